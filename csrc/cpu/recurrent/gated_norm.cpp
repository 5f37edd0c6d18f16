// The gated RMSNorm. A group is read from memory once, and the backward pass computes its norm again.
#include <cmath>

#include "../rows.h"
#include "recurrent.h"
// After the vectors that it computes on.
#include "../../common/formulas.h"

namespace oslo::recurrent {
namespace {

// The weight's gradient is summed over so many rows at a time, which keeps a long sum's rounding small.
constexpr int64_t kRowsInSum = 128;

OSLO_FUNCTION Point activated(Vec gate, bool is_silu) {
  if (is_silu) return Silu::at(gate);
  const Vec sigmoid = times_sigmoid(splat(1), gate, Vec{}).value;
  return {sigmoid, sigmoid * (1.f - sigmoid)};
}

// A row of tensors that have one shape, and each its own strides.
struct RowIndex {
  int64_t i, j, k;

  RowIndex(const View& x, int64_t row)
      : i(row / x.size[2] / x.size[1]), j(row / x.size[2] % x.size[1]), k(row % x.size[2]) {}

  template <class T>
  T* in(const View& view) const {
    return view.at<T>(i, j, k);
  }
};

// Calls body(a value of the element type, `gates_first` as a constant).
template <class Body>
void with_form(const View& x, bool gates_first, Body body) {
  with_type(x, [&](auto type) { gates_first ? body(type, std::true_type{}) : body(type, std::false_type{}); });
}

// The weight in fp32 for each feature, where the groups may share one.
const float* weight_by_feature(Scratch (&scratch)[2], const View& weight, int64_t features) {
  const float* values = columns(scratch[0], weight, weight.cols);
  float* repeated = scratch[1].get(features);
  for (int64_t first = 0; first < features; first += weight.cols) std::copy_n(values, weight.cols, repeated + first);
  return repeated;
}

}  // namespace

void gated_norm_forward(View x, View gate, View weight, View out, float eps, int group_size, bool gates_first,
                        bool is_silu) {
  static thread_local Scratch for_weight[2];
  const float* weights = weight_by_feature(for_weight, weight, x.cols);
  with_form(x, gates_first, [&](auto type, auto is_first) {
    using T = decltype(type);
    for_rows(x, [=](int64_t row, int) {
      static thread_local Scratch scratch;
      float* gated = scratch.get(group_size);
      const RowIndex index(x, row);
      for (int64_t first = 0; first < x.cols; first += group_size) {
        const T *in = index.in<T>(x) + first, *z = index.in<T>(gate) + first;
        T* target = index.in<T>(out) + first;
        Vec squares{};
        const auto gate_at = [=](int64_t i, int n) OSLO_INLINE { return activated(fetch(z + i, n), is_silu).value; };
        map_vectors(group_size, gate_at, [&](int64_t i, int n, Vec factor) OSLO_INLINE {
          const Vec value = fetch(in + i, n), product = value * factor;
          squares += is_first ? product * product : value * value;
          store(gated + i, kLanes, product);
        });
        const float scale = 1 / std::sqrt(sum(squares) / group_size + eps);
        for_vectors(group_size, [=](int64_t i, int n) OSLO_INLINE {
          store(target + i, n, load(gated + i, kLanes) * scale * load(weights + first + i, n));
        });
      }
    });
  });
}

void gated_norm_backward(View dout, View x, View gate, View weight, View dx, View dgate, View dweight, float eps,
                         int group_size, bool gates_first, bool is_silu) {
  static thread_local Scratch for_weight[2];
  const float* weights = weight_by_feature(for_weight, weight, x.cols);
  const int runs = threads_for(dweight ? std::min(x.rows, dweight.rows) : x.rows, x.rows * x.cols);
  if (dweight) std::fill_n(dweight.row<float>(0), dweight.rows * dweight.cols, 0.f);
  with_form(x, gates_first, [&](auto type, auto is_first) {
    using T = decltype(type);
    in_parallel(runs, [=](int run) {
      static thread_local Scratch scratch[3];
      float *factors = scratch[0].get(group_size), *slopes = scratch[1].get(group_size), *sums = scratch[2].get(x.cols);

      const auto group_backward = [=](const RowIndex& index, int64_t first) {
        const T *in = index.in<T>(x) + first, *z = index.in<T>(gate) + first, *gradient = index.in<T>(dout) + first;
        T *din = index.in<T>(dx) + first, *dz = index.in<T>(dgate) + first;
        const float* w = weights + first;
        Vec squares{}, along{};
        const auto gate_at = [=](int64_t i, int n) OSLO_INLINE { return activated(fetch(z + i, n), is_silu); };
        map_vectors(group_size, gate_at, [&](int64_t i, int n, Point point) OSLO_INLINE {
          const Vec value = fetch(in + i, n), product = value * point.value;
          squares += is_first ? product * product : value * value;
          along += fetch(gradient + i, n) * load(w + i, n) * product;
          store(factors + i, kLanes, point.value);
          store(slopes + i, kLanes, point.slope);
        });
        // The output is product * scale * w, and the scale depends on what was squared.
        const float scale = 1 / std::sqrt(sum(squares) / group_size + eps),
                    pull = sum(along) * scale * scale * scale / group_size;
        for_vectors(group_size, [=](int64_t i, int n) OSLO_INLINE {
          const Vec value = load(in + i, n), factor = load(factors + i, kLanes), scaled = load(gradient + i, n) * scale;
          const Vec product = value * factor, direct = scaled * load(w + i, n);
          const Vec dproduct = is_first ? direct - pull * product : direct;
          store(din + i, n, is_first ? dproduct * factor : dproduct * factor - pull * value);
          store(dz + i, n, dproduct * value * load(slopes + i, kLanes));
          add_to(sums + first, i, n, scaled * product);
        });
      };

      const int64_t end = x.rows * (run + 1) / runs;
      for (int64_t begin = x.rows * run / runs; begin < end; begin += kRowsInSum) {
        std::fill_n(sums, x.cols, 0.f);
        for (int64_t row = begin; row < std::min(end, begin + kRowsInSum); ++row) {
          const RowIndex index(x, row);
          for (int64_t first = 0; first < x.cols; first += group_size) group_backward(index, first);
        }
        for_vectors(x.cols,
                    [=](int64_t i, int n) OSLO_INLINE { add_to(dweight.row<float>(run), i, n, load(sums + i, n)); });
      }
    });
  });
}

}  // namespace oslo::recurrent
