// A whole block for one new token in each of a few rows. The other kernels do the arithmetic; what this saves is the
// Python between them. Like `matvec`, it checks its own arguments.
#pragma once

#include <utility>
#include <vector>

#include "../common/view.h"

namespace oslo {

class BlockStep {
 public:
  using Layer = std::pair<View, View>;  // a weight, and perhaps a bias

  struct Shape {
    int input_layers;  // of attention: one that is packed, or three
    bool is_gated, is_parallel, is_centered, is_transposed, is_interleaved;
    int activation;
  };

  // x: (batch, 1, width). `layers`: attention's norm, input layers and output layer; then the MLP's norm unless the
  // block is parallel, its gate if it has one, up and down. `cos` and `sin` are as the model makes them, or absent.
  BlockStep(const Shape& shape, View x, std::vector<Layer> layers, View cos, View sin, int64_t head_width);

  // Of queries, keys and values together. Zero if the arguments do not fit.
  int64_t heads() const { return heads_; }

  // packed: (batch, heads, 1, head width), contiguous.
  void project(View packed, int key_heads, float eps);

  // `k` and `v` hold every position so far. y: as x, contiguous. Throws if they or the mask do not fit.
  void finish(View q, View k, View v, View mask, View y, float scale, bool is_causal, int window, float eps);
  // The part of `finish` that follows attention. mixed: (batch, heads * head width). Throws if that does not fit.
  void finish_after_attention(View mixed, View y, float eps);

 private:
  bool fits() const;
  int64_t width_of(int first, int count) const;
  View room(int slot, int64_t cols) const;
  View normalized(const View& stream, int layer, float eps) const;
  View multiplied(const View& input, int first, int count, View out) const;

  Shape shape_;
  View x_, cos_, sin_;
  std::vector<Layer> layers_;
  int out_, up_, down_;  // places in `layers_`
  int64_t head_width_, heads_ = 0;
};

}  // namespace oslo
