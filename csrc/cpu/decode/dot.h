// Dot products of a matrix's rows with a few inputs. The matrix is read once, as a few long streams that are far
// apart: those come from memory about 15% faster than one stream does.
#pragma once

#include "../tile.h"
#include "team.h"

namespace oslo::decode {

// How a vector of weights meets a vector of inputs: as floats, or as pairs of bf16 where the CPU multiplies those.
template <class T, class X>
OSLO_FUNCTION Bits load_words(const T* values, int n) {
  if constexpr (std::is_same_v<X, BFloat16>) return read<Bits>(values, 2 * n);
  else return (Bits)load(values, n);
}

template <uint32_t kDistance, uint32_t kPartner>
struct Merge {
  static constexpr uint32_t at(uint32_t lane) { return (lane ^ kPartner) + (lane & kDistance ? kLanes : 0); }
};

// Adds the lanes that are kDistance apart, in `a` and in `b`, and keeps each of those sums once.
template <uint32_t kDistance>
OSLO_FUNCTION Vec fold(Vec a, Vec b) {
  return shuffle<Merge<kDistance, 0>>(a, b) + shuffle<Merge<kDistance, kDistance>>(a, b);
}

// out[i * gap] = sum(vectors[i]), with the same bits whichever way is taken.
template <int kLines>
OSLO_FUNCTION void store_sums(const Vec (&vectors)[kLines], float* out, int64_t gap) {
  if constexpr (kLines == 4 && kLanes == 16) {
    Vec v = fold<kLanes / 4>(fold<kLanes / 2>(vectors[0], vectors[2]), fold<kLanes / 2>(vectors[1], vectors[3]));
    v += shuffle<Swap<2>>(v, v);
    v += shuffle<Swap<1>>(v, v);
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) out[line * gap] = v[line * kLanes / 4];
  } else {
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) out[line * gap] = sum(vectors[line]);
  }
}

// kLines rows of a weight, `gap` rows apart, against the rows of `out`: kCount at a time, and the rest in one go.
// A row's result does not depend on which others are with it.
template <int kLines, int kCount, class T, class X>
OSLO_FUNCTION void multiply_lines(const View& weight, int64_t first, int64_t gap, const X* x, int64_t x_pitch,
                                  Rows out) {
  constexpr int kStep = sizeof(Bits) / sizeof(X), kLine = 64 / sizeof(T), kAhead = 16 * kLine;
  const T* lines = weight.row<T>(first);
  const int64_t pitch = gap * weight.pitch, depth = weight.cols;
  for (; out.count >= kCount; out = out.rows(kCount, out.count - kCount), x += kCount * x_pitch) {
    Vec sums[kCount][kLines] = {};
    const auto add = [&](int64_t i, int n) OSLO_INLINE {
      Bits weights[kLines];
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) weights[line] = load_words<T, X>(lines + line * pitch + i, n);
#pragma GCC unroll 4
      for (int row = 0; row < kCount; ++row) {
        const Bits inputs = load_words<X, X>(x + row * x_pitch + i, n);
#pragma GCC unroll 4
        for (int line = 0; line < kLines; ++line)
          sums[row][line] = multiply_add<X>(inputs, weights[line], sums[row][line]);
      }
    };
    int64_t i = 0;
    for (; i + kLine <= depth; i += kLine) {
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) __builtin_prefetch(lines + line * pitch + i + kAhead, 0, 2);
#pragma GCC unroll 8
      for (int part = 0; part < kLine; part += kStep) add(i + part, kStep);
    }
    for (; i < depth; i += kStep) add(i, std::min<int64_t>(kStep, depth - i));
#pragma GCC unroll 4
    for (int row = 0; row < kCount; ++row) store_sums(sums[row], out[row] + first, gap);
  }
  if constexpr (kCount > 1) multiply_lines<kLines, kCount - 1, T>(weight, first, gap, x, x_pitch, out);
}

// Sets the columns of `out` from `begin` to `end`, for a weight that is stored by rows.
template <class T, class X>
void multiply_by_rows(const View& weight, const X* x, int64_t x_pitch, int64_t begin, int64_t end, Rows out) {
  constexpr int kLines = kLanes == 16 ? 4 : 3, kCount = kLanes == 16 ? 4 : 3;  // as many as there are registers for
  const int64_t gap = (end - begin) / kLines;
  for (int64_t line = begin; line < begin + gap; ++line)
    multiply_lines<kLines, kCount, T>(weight, line, gap, x, x_pitch, out);
  for (int64_t line = begin + kLines * gap; line < end; ++line)
    multiply_lines<1, 1, T>(weight, line, 0, x, x_pitch, out);
}

}  // namespace oslo::decode
