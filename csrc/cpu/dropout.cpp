// Bias + dropout + residual.
#include "rows.h"

namespace oslo {

void dropout_forward(View x, View bias, View residual, View seed, View y, double p) {
  static thread_local Scratch scratch;
  const float* b = columns(scratch, bias, x.cols);
  const Dropout dropout(p, seed);
  with_types(x, y, [&](auto narrow, auto type) {
    using Branch = decltype(narrow);
    using T = decltype(type);
    for_rows(x, [=](int64_t row, int) {
      const Branch* in = x.row<Branch>(row);
      const T* skip = residual.row<T>(row);
      T* out = y.row<T>(row);
      const RowMask mask(dropout, row);
      for_vectors(x.cols, [=](int64_t i, int n) OSLO_INLINE {
        const Vec kept = (fetch(in + i, n) + load(b + i, n)) * mask.at(i);
        store(out + i, n, skip ? kept + fetch(skip + i, n) : kept);
      });
    });
  });
}

void dropout_backward(View dy, View seed, View dx, View dbias, double p) {
  const Dropout dropout(p, seed);
  with_types(dx, dy, [&](auto narrow, auto type) {
    using Branch = decltype(narrow);
    using T = decltype(type);
    for_rows(dy, {dbias}, [=](int64_t row, int run) {
      const T* grad = dy.row<T>(row);
      Branch* out = dx.row<Branch>(row);
      float* db = dbias.row<float>(run);
      const RowMask mask(dropout, row);
      for_vectors(dy.cols, [=](int64_t i, int n) OSLO_INLINE {
        const Vec kept = fetch(grad + i, n) * mask.at(i);
        if (out) store(out + i, n, kept);
        add_to(db, i, n, kept);
      });
    });
  });
}

}  // namespace oslo
