// Bias + activation, optionally gated. A thread stays with its columns, and so keeps their bias and its gradient.
#include "pack.h"
// After the scalars that it computes on.
#include "../common/formulas.h"

namespace oslo {
namespace {

template <class T, class Function>
__global__ void forward(View x, View bias, View y) {
  const Columns columns = own_columns(y.cols);
  if (columns.count <= 0) return;
  const Pack b = load_any(bias, columns);
  const bool is_gated = x.cols > y.cols;
  for (int64_t row = blockIdx.y; row < x.rows; row += gridDim.y) {
    Pack v = load(x.row<T>(row), columns);
    const Pack gain = load(is_gated ? x.row<T>(row) + y.cols : nullptr, columns);
    OSLO_EACH(lane) v[lane] = Function::at(v[lane] + b[lane]).value * (is_gated ? gain[lane] : 1);
    store(y.row<T>(row), columns, v);
  }
}

template <class T, class Function>
__global__ void backward(View dy, View x, View bias, View dx, View dbias, View y) {
  const Columns columns = own_columns(dy.cols);
  if (columns.count <= 0) return;
  const Pack b = load_any(bias, columns);
  const bool is_gated = x.cols > dy.cols;
  Pack sums{};
  for (int64_t row = blockIdx.y; row < x.rows; row += gridDim.y) {
    Pack v = load(x.row<T>(row), columns), g = load(dy.row<T>(row), columns);
    Pack gain = load(is_gated ? x.row<T>(row) + dy.cols : nullptr, columns);
    OSLO_EACH(lane) {
      const Point point = Function::at(v[lane] + b[lane]);
      const float factor = is_gated ? gain[lane] : 1;
      v[lane] = point.value * factor;
      gain[lane] = g[lane] * point.value;
      g[lane] *= point.slope * factor;
      sums[lane] += g[lane];
    }
    store(dx.row<T>(row), columns, g);
    if (is_gated) store(dx.row<T>(row) + dy.cols, columns, gain);
    store(y.row<T>(row), columns, v);
  }
  store(dbias.row<float>(blockIdx.y), columns, sums);
}

}  // namespace

void activation_forward(View x, View bias, View y, int activation) {
  with_type(x, [&](auto type) {
    using T = decltype(type);
    with_activation(activation, [&](auto function) {
      launch(forward<T, decltype(function)>, by_columns(y), x, bias, y);
    });
  });
}

void activation_backward(View dy, View x, View bias, View dx, View dbias, View y, int activation) {
  with_type(x, [&](auto type) {
    using T = decltype(type);
    with_activation(activation, [&](auto function) {
      launch(backward<T, decltype(function)>, by_columns(dy, {dbias}), dy, x, bias, dx, dbias, y);
    });
  });
}

}  // namespace oslo
