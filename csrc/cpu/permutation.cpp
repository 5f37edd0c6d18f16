// From tokens to their rows among the experts', and back. Each token is read or written once.
#include "rows.h"

namespace oslo {

void spread_rows(View tokens, View slots, View weights, View others, View rows, View dots) {
  with_type(tokens, [&](auto type) {
    using T = decltype(type);
    for_rows(tokens, [=](int64_t token, int) {
      const T* in = tokens.row<T>(token);
      for (int64_t choice = 0; choice < slots.cols; ++choice) {
        const int64_t slot = slots.row<int64_t>(token)[choice];
        float dot = 0;
        if (slot >= 0) {
          const float weight = weights ? weights.row<float>(token)[choice] : 1;
          T* out = rows.row<T>(slot);
          for_vectors(tokens.cols, [=](int64_t i, int n) OSLO_INLINE { store(out + i, n, load(in + i, n) * weight); });
          if (const T* other = others.row<T>(slot))
            dot = sum_over(tokens.cols, [=](int64_t i, int n) OSLO_INLINE {
              return load(in + i, n) * fetch(other + i, n);
            });
        }
        if (dots) dots.row<float>(token)[choice] = dot;
      }
    });
  });
}

void combine_rows(View rows, View slots, View weights, View tokens) {
  with_type(tokens, [&](auto type) {
    using T = decltype(type);
    for_rows(tokens, [=](int64_t token, int) {
      const int64_t* own = slots.row<int64_t>(token);
      const float* factors = weights.row<float>(token);
      T* out = tokens.row<T>(token);
      for_vectors(tokens.cols, [=](int64_t i, int n) OSLO_INLINE {
        Vec total{};
        for (int64_t choice = 0; choice < slots.cols; ++choice)
          if (own[choice] >= 0) total += fetch(rows.row<T>(own[choice]) + i, n) * (factors ? factors[choice] : 1);
        store(out + i, n, total);
      });
    });
  });
}

}  // namespace oslo
