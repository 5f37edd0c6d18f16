// Scale + mask + softmax.
#include "scores.h"

namespace oslo {

void softmax_forward(View x, View mask, View y, float scale, bool is_causal, int window) {
  const int64_t heads = x.size[1], queries = x.size[2], keys = x.cols;
  const Band band{is_causal, window, queries, keys};
  with_type(x, [&](auto type) {
    using T = decltype(type);
    for_rows(x, [=](int64_t row, int) {
      static thread_local Scratch scratch;
      float* weights = scratch.get(keys + kLanes);
      const QueryMask visible(mask, band, row / queries / heads, row / queries % heads, row % queries);
      const float share = visible.exponentiate(x.row<T>(row), scale, {0, keys}, weights, x.row<T>(row + 1));
      T* out = y.row<T>(row);
      for_vectors(keys, [=](int64_t i, int n) OSLO_INLINE { store(out + i, n, load(weights + i, kLanes) * share); });
    });
  });
}

void softmax_backward(View dy, View y, View dx, float scale, bool is_causal, int window) {
  const Band band{is_causal, window, y.size[2], y.cols};
  with_type(y, [&](auto type) {
    using T = decltype(type);
    for_rows(y, [=](int64_t row, int) {
      const T *grad = dy.row<T>(row), *weights = y.row<T>(row);
      const auto along = [=](int64_t i, int n) OSLO_INLINE { return fetch(grad + i, n) * fetch(weights + i, n); };
      const float level = sum_over(y.cols, along);
      const Span span = band.of(row % band.queries);
      T* out = dx.row<T>(row);
      for_vectors(y.cols, [=](int64_t i, int n) OSLO_INLINE {
        store(out + i, n, within(span, i, load(weights + i, n) * (load(grad + i, n) - level) * scale, 0));
      });
    });
  });
}

}  // namespace oslo
