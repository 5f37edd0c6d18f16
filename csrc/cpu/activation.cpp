// Bias + activation, optionally gated: GELU (exact and tanh), SiLU, ReLU and its square, and so SwiGLU and GeGLU.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")  // on x86 it would not interleave the chains of `map_vectors`
#endif
#include "rows.h"
// After the vectors that it computes on.
#include "../common/formulas.h"

namespace oslo {

void activation_forward(View x, View bias, View y, int activation) {
  static thread_local Scratch scratch;
  const int64_t cols = y.cols;
  const float* b = columns(scratch, bias, cols);
  with_type(x, [&](auto type) {
    with_activation(activation, [&](auto function) {
      using T = decltype(type);
      using Function = decltype(function);
      for_rows(x, [=](int64_t row, int) {
        const T *in = x.row<T>(row), *gain = x.cols > cols ? in + cols : nullptr;
        T* out = y.row<T>(row);
        const auto at = [=](int64_t i, int n) OSLO_INLINE { return Function::at(fetch(in + i, n) + load(b + i, n)); };
        map_vectors(cols, at, [=](int64_t i, int n, Point point) OSLO_INLINE {
          store(out + i, n, gain ? point.value * fetch(gain + i, n) : point.value);
        });
      });
    });
  });
}

void activation_backward(View dy, View x, View bias, View dx, View dbias, View y, int activation) {
  static thread_local Scratch scratch;
  const int64_t cols = dy.cols;
  const float* b = columns(scratch, bias, cols);
  with_type(x, [&](auto type) {
    with_activation(activation, [&](auto function) {
      using T = decltype(type);
      using Function = decltype(function);
      for_rows(x, {dbias}, [=](int64_t row, int run) {
        const T *in = x.row<T>(row), *grad = dy.row<T>(row), *gain = x.cols > cols ? in + cols : nullptr;
        T *out = dx.row<T>(row), *again = y.row<T>(row);
        float* db = dbias.row<float>(run);
        const auto at = [=](int64_t i, int n) OSLO_INLINE { return Function::at(fetch(in + i, n) + load(b + i, n)); };
        map_vectors(cols, at, [=](int64_t i, int n, Point point) OSLO_INLINE {
          const Vec g = fetch(grad + i, n), factor = gain ? fetch(gain + i, n) : splat(1);
          const Vec result = g * point.slope * factor;
          store(out + i, n, result);
          if (gain) store(out + cols + i, n, g * point.value);
          if (again) store(again + i, n, point.value * factor);
          add_to(db, i, n, result);
        });
      });
    });
  });
}

}  // namespace oslo
