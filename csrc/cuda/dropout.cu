// Bias + dropout + residual.
#include "pack.h"

namespace oslo {
namespace {

template <class Branch, class T>
__global__ void forward(View x, View bias, View residual, View y, Dropout dropout) {
  const Columns columns = own_columns(x.cols);
  if (columns.count <= 0) return;
  const Pack b = load_any(bias, columns);
  for (int64_t row = blockIdx.y; row < x.rows; row += gridDim.y) {
    Pack result = load(residual.row<T>(row), columns);
    const Pack v = load(x.row<Branch>(row), columns), mask = dropout_mask(dropout, row, columns);
    OSLO_EACH(lane) result[lane] += (v[lane] + b[lane]) * mask[lane];
    store(y.row<T>(row), columns, result);
  }
}

template <class Branch, class T>
__global__ void backward(View dy, View dx, View dbias, Dropout dropout) {
  const Columns columns = own_columns(dy.cols);
  if (columns.count <= 0) return;
  Pack sums{};
  for (int64_t row = blockIdx.y; row < dy.rows; row += gridDim.y) {
    Pack g = load(dy.row<T>(row), columns);
    const Pack mask = dropout_mask(dropout, row, columns);
    OSLO_EACH(lane) sums[lane] += g[lane] *= mask[lane];
    store(dx.row<Branch>(row), columns, g);
  }
  store(dbias.row<float>(blockIdx.y), columns, sums);
}

}  // namespace

void dropout_forward(View x, View bias, View residual, View seed, View y, double p) {
  with_types(x, y, [&](auto narrow, auto type) {
    launch(forward<decltype(narrow), decltype(type)>, by_columns(x), x, bias, residual, y, Dropout(p, seed));
  });
}

void dropout_backward(View dy, View seed, View dx, View dbias, double p) {
  with_types(dx, dy, [&](auto narrow, auto type) {
    launch(backward<decltype(narrow), decltype(type)>, by_columns(dy, {dbias}), dy, dx, dbias, Dropout(p, seed));
  });
}

}  // namespace oslo
