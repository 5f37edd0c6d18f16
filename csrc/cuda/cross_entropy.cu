// Cross entropy in two halves, so that ranks holding parts of the vocabulary can pool their statistics in between.
#include "pack.h"
// After the scalars that it computes on.
#include "../common/formulas.h"

namespace oslo {
namespace {

template <class T>
__global__ void __launch_bounds__(kMaxThreads) gather_stats(View logits, View targets, View stats, float cap) {
  for_rows(logits, [&](int64_t row) {
    const T* in = logits.row<T>(row);
    Exponentials exponentials;
    float total = 0;
    for_packs(logits.cols, [&](Columns columns) {
      Pack v = load(in, columns);
      OSLO_EACH(lane) total += v[lane] = capped(v[lane], cap).value;
      exponentials.add(v, columns.count);
    });
    exponentials.pool_over_block();
    total = block_sum(total);
    if (threadIdx.x != 0) return;
    const int64_t column = targets.row<int64_t>(0)[row];
    const float chosen = column >= 0 && column < logits.cols ? capped(float(in[column]), cap).value : 0;
    store(stats.row<float>(row), {0, 4}, Pack{{exponentials.top, exponentials.sum, chosen, total}});
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    write_gradient(View targets, View norms, View logits, float on_target, float on_all, float cap) {
  for_rows(logits, [&](int64_t row) {
    const Pack norm = load(norms.row<float>(row), {0, 3});
    const float top = norm[0], scale = norm[2], gain = scale / norm[1];
    const int64_t column = targets.row<int64_t>(0)[row];
    for_packs(logits.cols, [&](Columns columns) {
      Pack v = load(logits.row<T>(row), columns);
      OSLO_EACH(lane) {
        const Point logit = capped(v[lane], cap);
        const float expected = columns.at + lane == column ? on_all + on_target : on_all;
        v[lane] = (exponential(logit.value - top) * gain - scale * expected) * logit.slope;
      }
      store(logits.row<T>(row), columns, v);
    });
  });
}

}  // namespace

void cross_entropy_stats(View logits, View targets, View stats, float cap) {
  with_type(logits, [&](auto type) {
    launch(gather_stats<decltype(type)>, by_rows(logits), logits, targets, stats, cap);
  });
}

void cross_entropy_gradient(View targets, View norms, View logits, float on_target, float on_all, float cap) {
  with_type(logits, [&](auto type) {
    launch(write_gradient<decltype(type)>, by_rows(logits), targets, norms, logits, on_target, on_all, cap);
  });
}

}  // namespace oslo
