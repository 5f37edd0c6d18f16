// What the kernels share: dtype dispatch, threads over rows, per-column parameters and their gradients, dropout masks.
#pragma once

#include <algorithm>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "../common/kernels.h"
#include "../common/random.h"
#include "vec.h"

namespace oslo {

// Calls body with a value of the view's element type.
template <class Body>
void with_type(const View& view, Body body) {
  view.dtype == Dtype::kFloat32 ? body(float{}) : body(BFloat16{});
}

// For a branch and the residual stream that it joins, which is fp32 under autocast and otherwise of the same type.
template <class Body>
void with_types(const View& branch, const View& stream, Body body) {
  if (branch && branch.dtype != stream.dtype) return body(BFloat16{}, float{});
  with_type(stream, [&](auto type) { body(type, type); });
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How many threads are worth waking for some items that touch so many elements in all.
inline int threads_for([[maybe_unused]] int64_t items, [[maybe_unused]] int64_t elements) {
#ifdef _OPENMP
  constexpr int64_t kElementsPerThread = 16384;
  return std::clamp<int64_t>(std::min(items, elements / kElementsPerThread), 1, omp_get_max_threads());
#else
  return 1;
#endif
}

// Calls body(run) for each run, on a thread of its own.
template <class Body>
void in_parallel(int runs, Body body) {
  if (runs == 1) return body(0);
  // The team keeps its full size: OpenMP ends and restarts threads when the size changes.
#pragma omp parallel for schedule(static) firstprivate(body)
  for (int run = 0; run < runs; ++run) body(run);
}

// Calls body(row, run) for each row. Clears the `partial_sums` first, and uses no more runs than they have rows.
template <class Body>
void for_rows(const View& matrix, std::initializer_list<View> partial_sums, Body body) {
  const int64_t rows = matrix.rows;
  int runs = threads_for(rows, rows * matrix.cols);
  for (const View& sums : partial_sums) {
    if (!sums) continue;
    runs = std::min<int64_t>(runs, sums.rows);
    std::fill_n(sums.row<float>(0), sums.rows * sums.cols, 0.f);
  }
  in_parallel(runs, [=](int run) {
    for (int64_t row = rows * run / runs, end = rows * (run + 1) / runs; row < end; ++row) body(row, run);
  });
}

template <class Body>
void for_rows(const View& matrix, Body body) {
  for_rows(matrix, {}, body);
}

// `sums` is null when nobody wants the gradient.
OSLO_FUNCTION void add_to(float* sums, int64_t i, int n, Vec v) {
  if (sums) store(sums + i, n, load(sums + i, n) + v);
}

// Memory that a thread keeps from call to call, aligned for vectors. Declare it `static thread_local`.
class Scratch {
 public:
  template <class T = float>
  T* get(int64_t count) {
    const size_t needed = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines_.size() < needed) lines_.assign(needed, Line{});
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// A per-column parameter in fp32, or `fill` in every column when it is absent.
inline const float* columns(Scratch& scratch, const View& parameter, int64_t cols, float fill = 0) {
  float* values = scratch.get(cols);
  with_type(parameter, [&](auto type) {
    const auto* source = parameter.row<decltype(type)>(0);
    for_vectors(cols, [=](int64_t i, int n) OSLO_INLINE {
      store(values + i, n, source ? load(source + i, n) : splat(fill));
    });
  });
  return values;
}

class RowMask {
 public:
  RowMask(const Dropout& dropout, int64_t row) : dropout_(dropout), draws_(dropout.seed, row) {}

  // 0 for a dropped element and 1 / (1 - p) for a kept one, from `column` on.
  OSLO_INLINE Vec at(int64_t column) const {
    if (dropout_.threshold == 0) return splat(dropout_.scale);
    return draws_.at(lane_index() + uint32_t(column)) < dropout_.threshold ? Vec{} : splat(dropout_.scale);
  }

 private:
  Dropout dropout_;
  RowDraws draws_;
};

}  // namespace oslo
