// Products of a matrix and a few vectors. They read the matrix once, unpacked, and so run at the speed of memory.
#pragma once

#include "tile.h"

namespace oslo {

// Calls body(offset, n) for each vector of some rows that lie `step` apart, and asks for what comes after them.
template <int kRows, class T, class Body>
OSLO_FUNCTION void stream(const T* rows, int64_t step, int64_t size, Body body) {
  constexpr int kLine = 64 / sizeof(T), kAhead = 16 * kLine;
  int64_t i = 0;
  for (; i + kLine <= size; i += kLine) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(rows + row * step + i + kAhead);
#pragma GCC unroll 8
    for (int part = 0; part < kLine; part += kLanes) body(i + part, kLanes);
  }
  for_vectors(size - i, [&](int64_t part, int n) OSLO_INLINE { body(i + part, n); });
}

// kRows rows of the matrix as it is stored, `gap` rows apart, from `first` on, against kCount vectors. A vector's
// result does not depend on which others are with it.
template <int kRows, int kCount, class T>
OSLO_FUNCTION void add_rows(const Operand<T>& matrix, int64_t first, int64_t gap, const float* x, int64_t x_pitch,
                            float* out, int64_t out_pitch) {
  const T* rows = matrix.data + first * matrix.pitch;
  const int64_t step = gap * matrix.pitch;
  Vec held[kRows * kCount] = {};
  if (matrix.is_transposed) {
#pragma GCC unroll 16
    for (int j = 0; j < kRows * kCount; ++j) held[j] = splat(x[j / kRows * x_pitch + first + j % kRows * gap]);
    stream<kRows>(rows, step, matrix.lines, [&](int64_t i, int n) OSLO_INLINE {
      Vec weights[kRows];
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) weights[row] = load(rows + row * step + i, n);
#pragma GCC unroll 8
      for (int j = 0; j < kCount; ++j) {
        Vec total = load(out + j * out_pitch + i, n);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) total += held[j * kRows + row] * weights[row];
        store(out + j * out_pitch + i, n, total);
      }
    });
  } else {
    stream<kRows>(rows, step, matrix.depth, [&](int64_t i, int n) OSLO_INLINE {
      Vec weights[kRows];
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) weights[row] = load(rows + row * step + i, n);
#pragma GCC unroll 8
      for (int j = 0; j < kCount; ++j) {
        const Vec vector = load(x + j * x_pitch + i, n);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) held[j * kRows + row] += vector * weights[row];
      }
    });
#pragma GCC unroll 16
    for (int j = 0; j < kRows * kCount; ++j) out[j / kRows * out_pitch + first + j % kRows * gap] += sum(held[j]);
  }
}

// Takes the vectors kCount at a time, and the rest in one go. The rows come from memory once, and then from L1.
template <int kRows, int kCount, class T>
OSLO_FUNCTION void add_rows_to_all(const Operand<T>& matrix, int64_t first, int64_t gap, const float* x,
                                   int64_t x_pitch, float* out, int64_t out_pitch, int64_t count) {
  for (; count >= kCount; count -= kCount, x += kCount * x_pitch, out += kCount * out_pitch)
    add_rows<kRows, kCount>(matrix, first, gap, x, x_pitch, out, out_pitch);
  if constexpr (kCount > 1) add_rows_to_all<kRows, kCount - 1>(matrix, first, gap, x, x_pitch, out, out_pitch, count);
}

// out[line] += the sum over the depth of matrix(line, i) * x[i], for each of `count` vectors.
template <class T>
void add_matvec(Operand<T> matrix, const float* x, float* out, int64_t count = 1, int64_t x_pitch = 0,
                int64_t out_pitch = 0) {
  // Long streams that are far apart come from memory up to twice as fast as neighbouring rows do.
  constexpr int kStreams = kLanes == 16 ? 4 : 3, kAtOnce = 4;  // as many sums as there are registers for
  const int64_t rows = matrix.is_transposed ? matrix.depth : matrix.lines, gap = rows / kStreams;
  for (int64_t row = 0; row < gap; ++row)
    add_rows_to_all<kStreams, kAtOnce>(matrix, row, gap, x, x_pitch, out, out_pitch, count);
  for (int64_t row = kStreams * gap; row < rows; ++row)
    add_rows_to_all<1, 1>(matrix, row, 0, x, x_pitch, out, out_pitch, count);
}

template <class From, class To>
OSLO_FUNCTION void convert(const From* source, int64_t count, To* target, float scale = 1) {
  for_vectors(count, [=](int64_t i, int n) OSLO_INLINE { store(target + i, n, load(source + i, n) * scale); });
}

}  // namespace oslo
