// Weights in eight bits: each group of 32 along a row is `scale * integers`, with a bf16 scale. That is 8.5 bits each.
// Inputs are cut into the same groups and get 16 bits, so nearly all of the error is the weights'.
#pragma once

#include <memory>

#include "team.h"

namespace oslo::decode {

constexpr int kGroup = 32;

// One group of one input row.
struct Int16Group {
  int16_t values[kGroup];
  float scale;
};

// out: a group for each 32 values, of which the last is filled with zeros.
template <class T>
void quantize_input(const T* values, int64_t count, Int16Group* out);

class Int8Matrix {
 public:
  // weight: (out_features, in_features), with any strides. Only this constructor reads it.
  explicit Int8Matrix(View weight);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  int64_t groups() const { return groups_; }  // in a row
  int64_t bytes() const { return panels_ * groups_ * sizeof(Tile); }
  bool has_shape_of(const View& weight) const { return weight.rows == rows_ && weight.cols == cols_; }

  // Sets the columns from `begin`, a multiple of kLanes, to `end`. x: the groups of each of out's rows.
  void multiply(const Int16Group* x, int64_t begin, int64_t end, Rows out) const;

  // Writes the values of one row, in whole groups.
  void widen_row(int64_t row, float* out) const;

 private:
  // One group of kLanes rows, so that a vector holds one pair of each row and no sum runs across lanes.
  struct Tile {
    BFloat16 scales[kLanes];
    int8_t pairs[kGroup / 2][kLanes][2];
  };
  struct Unmap {
    size_t bytes;
    void operator()(Tile* tiles) const;
  };

  template <class T>
  void fill(const View& weight, int64_t panel);
  template <int kPanels, int kCount, class Prefetch>
  void multiply_panels(const Int16Group* x, int64_t first, int64_t end, Rows out, Prefetch prefetch) const;

  int64_t rows_, cols_, panels_, groups_;
  std::unique_ptr<Tile[], Unmap> tiles_;  // panel by panel
};

// These two serve a model that has only the int8 weights, outside the step. They throw std::invalid_argument unless
// their arguments fit.

// out = x @ matrix.T + bias. Without `ends`, the matrices' outputs lie side by side. With them, matrix g takes the rows
// up to ends[g] that no earlier one has, and row g of `bias`.
void int8_matmul(View x, const std::vector<const Int8Matrix*>& matrices, View bias, View ends, View out);

// out = matrix[ids].
void int8_rows(View ids, const Int8Matrix& matrix, View out);

}  // namespace oslo::decode
