// From tokens to their rows among the experts', and back. A block takes a token, and no sum needs an atomic add.
#include "pack.h"

namespace oslo {
namespace {

template <class T>
__global__ void spread(View tokens, View slots, View weights, View others, View rows, View dots) {
  for_rows(tokens, [&](int64_t token) {
    for (int64_t choice = 0; choice < slots.cols; ++choice) {
      const int64_t slot = slots.row<int64_t>(token)[choice];
      const float weight = weights ? weights.row<float>(token)[choice] : 1;
      float dot = 0;
      for_packs(slot < 0 ? 0 : tokens.cols, [&](Columns columns) {
        Pack v = load(tokens.row<T>(token), columns);  // from the cache, after the first choice
        const Pack other = load(others.row<T>(slot), columns);
        OSLO_EACH(lane) {
          dot += v[lane] * other[lane];
          v[lane] *= weight;
        }
        store(rows.row<T>(slot), columns, v);
      });
      if (!dots) continue;
      dot = block_sum(dot);
      if (threadIdx.x == 0) dots.row<float>(token)[choice] = dot;
    }
  });
}

template <class T>
__global__ void combine(View rows, View slots, View weights, View tokens) {
  for_rows(tokens, [&](int64_t token) {
    for_packs(tokens.cols, [&](Columns columns) {
      Pack total{};
      for (int64_t choice = 0; choice < slots.cols; ++choice) {
        const int64_t slot = slots.row<int64_t>(token)[choice];
        if (slot < 0) continue;
        const float weight = weights ? weights.row<float>(token)[choice] : 1;
        const Pack v = load(rows.row<T>(slot), columns);
        OSLO_EACH(lane) total[lane] += weight * v[lane];
      }
      store(tokens.row<T>(token), columns, total);
    });
  });
}

}  // namespace

void spread_rows(View tokens, View slots, View weights, View others, View rows, View dots) {
  with_type(tokens, [&](auto type) {
    launch(spread<decltype(type)>, by_rows(tokens), tokens, slots, weights, others, rows, dots);
  });
}

void combine_rows(View rows, View slots, View weights, View tokens) {
  with_type(tokens, [&](auto type) { launch(combine<decltype(type)>, by_rows(tokens), rows, slots, weights, tokens); });
}

}  // namespace oslo
