// Scale + mask + softmax. A block takes a row.
#include "../common/masking.h"
#include "pack.h"

namespace oslo {
namespace {

OSLO_DEVICE bool contains(Span span, int64_t key) { return key >= span.begin && key < span.end; }

OSLO_DEVICE Pack addend(const View& mask, int64_t offset, Columns columns) {
  if (!mask || mask.dtype != Dtype::kBool) return load_any(mask, columns, offset);
  const bool* shown = mask.row<bool>(0) + offset + columns.at;
  Pack pack{};
  OSLO_EACH(lane) if (lane < columns.count && !shown[lane]) pack[lane] = -kInfinity;
  return pack;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) forward(View x, View mask, View y, float scale, Band band) {
  for_rows(x, [&](int64_t row) {
    const int64_t query = row % band.queries, matrix = row / band.queries;
    const int64_t offset = mask.offset(matrix / x.size[1], matrix % x.size[1], query);
    const Span span = band.of(query);
    const auto scores = [&](Columns columns) {
      const Pack v = load(x.row<T>(row), columns);
      Pack masked = addend(mask, offset, columns);
      OSLO_EACH(lane) masked[lane] += contains(span, columns.at + lane) ? v[lane] * scale : outside_band(mask);
      return masked;
    };

    Exponentials exponentials;
    for_packs(x.cols, [&](Columns columns) { exponentials.add(scores(columns), columns.count); });
    exponentials.pool_over_block();
    const float share = exponentials.sum == 0 ? 0 : 1 / exponentials.sum;
    for_packs(x.cols, [&](Columns columns) {
      Pack v = scores(columns);
      OSLO_EACH(lane) v[lane] = exponential(v[lane] - exponentials.top) * share;
      store(y.row<T>(row), columns, v);
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) backward(View dy, View y, View dx, float scale, Band band) {
  for_rows(y, [&](int64_t row) {
    float level = 0;
    for_packs(y.cols, [&](Columns columns) {
      const Pack g = load(dy.row<T>(row), columns), weights = load(y.row<T>(row), columns);
      OSLO_EACH(lane) level += g[lane] * weights[lane];
    });
    level = block_sum(level);
    const Span span = band.of(row % band.queries);
    for_packs(y.cols, [&](Columns columns) {
      Pack g = load(dy.row<T>(row), columns);
      const Pack weights = load(y.row<T>(row), columns);
      OSLO_EACH(lane) g[lane] = contains(span, columns.at + lane) ? weights[lane] * (g[lane] - level) * scale : 0;
      store(dx.row<T>(row), columns, g);
    });
  });
}

}  // namespace

void softmax_forward(View x, View mask, View y, float scale, bool is_causal, int window) {
  const Band band{is_causal, window, x.size[2], x.cols};
  with_type(x, [&](auto type) { launch(forward<decltype(type)>, by_rows(x), x, mask, y, scale, band); });
}

void softmax_backward(View dy, View y, View dx, float scale, bool is_causal, int window) {
  const Band band{is_causal, window, y.size[2], y.cols};
  with_type(y, [&](auto type) { launch(backward<decltype(type)>, by_rows(y), dy, y, dx, scale, band); });
}

}  // namespace oslo
