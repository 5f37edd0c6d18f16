// The linear layers of a decoding step, for a few rows. They read each weight once, at the speed of memory.
#pragma once

#include "model.h"

namespace oslo::decode {

// The input of some layers, in a thread's own memory. It is converted to each form that they need once.
class Input {
 public:
  // `adapters` has the number of each row's adapter, or is null.
  Input(Rows rows, const int64_t* adapters) : rows(rows), adapters(adapters) {}

  const BFloat16* in_bfloat16(Worker& worker);  // with the pitch of `rows`
  const Int16Group* in_int16(Worker& worker);
  Rows reduced_by(Worker& worker, const LowRank& update);  // x @ a.T, for the rows that it applies to

  const Rows rows;
  const int64_t* const adapters;

 private:
  BFloat16* bfloat16_ = nullptr;
  Int16Group* int16_ = nullptr;
  std::vector<std::pair<const LowRank*, Rows>> reduced_;
};

// Some layers with one input, whose outputs lie side by side.
struct Product {
  const Linear* layers;
  size_t count;
  Input* input;
  Rows out{};  // set by `multiply`, in shared memory
};

// All threads call it with the same products, and divide them. On return each can read all the outputs.
void multiply(Worker& worker, Product* products, size_t count);

inline Rows multiply(Worker& worker, const Linear* layers, size_t count, Input input) {
  Product product{layers, count, &input};
  multiply(worker, &product, 1);
  return product.out;
}

// Sets the columns of `out` from `begin` to `end` to those of x @ weight.T, on this thread. The weight lies by rows.
void multiply_floats(const View& weight, Rows x, int64_t begin, int64_t end, Rows out);

// A parameter's values from `offset` on, whichever its dtype.
OSLO_FUNCTION Vec load_parameter(const View& parameter, int64_t offset, int n) {
  if (parameter.dtype == Dtype::kFloat32) return load(static_cast<const float*>(parameter.data) + offset, n);
  return load(static_cast<const BFloat16*>(parameter.data) + offset, n);
}

}  // namespace oslo::decode
