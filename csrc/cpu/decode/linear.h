// The linear layers of a decoding step. They read each weight once: at the speed of memory for a few rows, and at that
// of the arithmetic for many.
#pragma once

#include "model.h"

namespace oslo::decode {

// The input of some layers. It may lie in each thread's own memory, with the same values.
class Input {
 public:
  // `adapters` has the number of each row's adapter, or is null.
  Input(Rows rows, const int64_t* adapters) : rows(rows), adapters(adapters) {}

  Rows reduced_by(Worker& worker, const LowRank& update);  // x @ a.T, for the rows that it applies to

  const Rows rows;
  const int64_t* const adapters;

 private:
  std::vector<std::pair<const LowRank*, Rows>> reduced_;
};

// Some layers with one input, whose outputs lie side by side.
struct Product {
  const Linear* layers;
  size_t count;
  Input* input;
  Rows out{};                // set by `multiply`, in shared memory
  float* converted[2] = {};  // for `multiply`'s own use: the input in bf16, and in int16
};

// All threads call it with the same products, and divide them. On return each can read all of this rank's outputs.
void multiply(Worker& worker, Product* products, size_t count);

// Sets the columns of `out` from `begin` to `end` to those of x @ weight.T, on this thread. The weight lies by rows.
void multiply_floats(const View& weight, Rows x, int64_t begin, int64_t end, Rows out);

// A parameter's values from `offset` on, whichever its dtype.
OSLO_FUNCTION Vec load_parameter(const View& parameter, int64_t offset, int n) {
  if (parameter.dtype == Dtype::kFloat32) return load(static_cast<const float*>(parameter.data) + offset, n);
  return load(static_cast<const BFloat16*>(parameter.data) + offset, n);
}

}  // namespace oslo::decode
