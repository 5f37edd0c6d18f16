// Products of a matrix and a few vectors. They read the matrix once, unpacked, and so run at the speed of memory.
#pragma once

#include "tile.h"

namespace oslo {

// Calls body(offset, n) for each vector of some rows that lie `step` apart, and asks for what comes after them.
template <int kRows, class T, class Body>
OSLO_FUNCTION void stream(const T* rows, int64_t step, int64_t size, Body body) {
  constexpr int kLine = 64 / sizeof(T), kAhead = 8 * kLine;
  int64_t i = 0;
  for (; i + kLine <= size; i += kLine) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(rows + row * step + i + kAhead);
#pragma GCC unroll 8
    for (int part = 0; part < kLine; part += kLanes) body(i + part, kLanes);
  }
  for_vectors(size - i, [&](int64_t part, int n) OSLO_INLINE { body(i + part, n); });
}

// kRows rows of the matrix as it is stored, `gap` rows apart, from `first` on.
template <int kRows, class T>
OSLO_FUNCTION void add_rows(const Operand<T>& matrix, int64_t first, int64_t gap, const float* x, float* out) {
  const T* rows = matrix.data + first * matrix.pitch;
  const int64_t step = gap * matrix.pitch;
  Vec held[kRows] = {};
  if (matrix.is_transposed) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) held[row] = splat(x[first + row * gap]);
    stream<kRows>(rows, step, matrix.lines, [&](int64_t i, int n) OSLO_INLINE {
      Vec total = load(out + i, n);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) total += held[row] * load(rows + row * step + i, n);
      store(out + i, n, total);
    });
  } else {
    stream<kRows>(rows, step, matrix.depth, [&](int64_t i, int n) OSLO_INLINE {
      const Vec v = load(x + i, n);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) held[row] += v * load(rows + row * step + i, n);
    });
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) out[first + row * gap] += sum(held[row]);
  }
}

// out[line] += the sum over the depth of matrix(line, i) * x[i], for each of `count` vectors.
template <class T>
void add_matvec(Operand<T> matrix, const float* x, float* out, int64_t count = 1, int64_t x_pitch = 0,
                int64_t out_pitch = 0) {
  // Long streams that are far apart come from memory up to twice as fast as neighbouring rows do.
  constexpr int kStreams = 4;
  const int64_t rows = matrix.is_transposed ? matrix.depth : matrix.lines, gap = rows / kStreams;
  for (int64_t row = 0; row < gap; ++row)
    for (int64_t i = 0; i < count; ++i) add_rows<kStreams>(matrix, row, gap, x + i * x_pitch, out + i * out_pitch);
  for (int64_t row = kStreams * gap; row < rows; ++row)
    for (int64_t i = 0; i < count; ++i) add_rows<1>(matrix, row, 0, x + i * x_pitch, out + i * out_pitch);
}

template <class From, class To>
OSLO_FUNCTION void convert(const From* source, int64_t count, To* target, float scale = 1) {
  for_vectors(count, [=](int64_t i, int n) OSLO_INLINE { store(target + i, n, load(source + i, n) * scale); });
}

}  // namespace oslo
