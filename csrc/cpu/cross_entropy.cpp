// Cross entropy in two halves, so that ranks holding parts of the vocabulary can pool their statistics in between.
#include "rows.h"
// After the vectors that it computes on.
#include "../common/formulas.h"

namespace oslo {

void cross_entropy_stats(View logits, View targets, View stats, float cap) {
  const int64_t cols = logits.cols;
  with_type(logits, [&](auto type) {
    using T = decltype(type);
    for_rows(logits, [=](int64_t row, int) {
      const T* in = logits.row<T>(row);

      // In spans, so that the row is read from memory once, and since one fp32 total would lose a vocabulary's worth
      // of tiny terms. The first top is finite, so that columns which are all -inf give a sum of zero and not NaN.
      constexpr int64_t kSpan = 1024;
      float top = kLowest;
      double exponentials = 0, total = 0;
      for (int64_t start = 0; start < cols; start += kSpan) {
        const int64_t length = std::min(kSpan, cols - start);
        alignas(64) float span[kSpan];
        Vec tops = splat(top), span_exponentials{}, span_total{};
        for_vectors(length, [&](int64_t i, int n) OSLO_INLINE {
          const Vec v = capped(load(in + start + i, n), cap).value;
          span_total += v;
          tops = larger(first(n, v, -kInfinity), tops);
          store(span + i, kLanes, first(n, v, -kInfinity));
        });
        if (const float raised = largest(tops); raised > top) {
          exponentials *= __builtin_exp(double(top) - raised);
          top = raised;
        }
        for (int64_t i = 0; i < length; i += kLanes) {
          __builtin_prefetch(in + start + kSpan + i);
          span_exponentials += exponential(load(span + i, kLanes) - top);
        }
        exponentials += sum(span_exponentials);
        total += sum(span_total);
      }

      const int64_t target = targets.row<int64_t>(0)[row];
      float* out = stats.row<float>(row);
      out[0] = top;
      out[1] = exponentials;
      out[2] = target >= 0 && target < cols ? capped(load(in + target, 1), cap).value[0] : 0;
      out[3] = total;
    });
  });
}

void cross_entropy_gradient(View targets, View norms, View logits, float on_target, float on_all, float cap) {
  const int64_t cols = logits.cols;
  with_type(logits, [&](auto type) {
    using T = decltype(type);
    for_rows(logits, [=](int64_t row, int) {
      T* data = logits.row<T>(row);
      const float* norm = norms.row<float>(row);
      const float top = norm[0], scale = norm[2], gain = scale / norm[1];
      const auto gradient = [=](Vec v, float expected) OSLO_INLINE {
        const Point logit = capped(v, cap);
        return (exponential(logit.value - top) * gain - scale * expected) * logit.slope;
      };

      const int64_t target = targets.row<int64_t>(0)[row];
      const bool here = target >= 0 && target < cols;
      const Vec at_target = here ? gradient(load(data + target, 1), on_all + on_target) : Vec{};
      for_vectors(cols, [=](int64_t i, int n) OSLO_INLINE { store(data + i, n, gradient(load(data + i, n), on_all)); });
      if (here) store(data + target, 1, at_target);
    });
  });
}

}  // namespace oslo
