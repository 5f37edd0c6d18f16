// Dot products of a matrix's rows with a few inputs. The matrix is read once, in the order in which it lies.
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

struct EveryFourth {
  static constexpr uint32_t at(uint32_t lane) { return 4 * lane % kLanes; }
};

// out[i] = sum(vectors[i]), with the same bits whichever way is taken.
template <int kLines>
OSLO_FUNCTION void store_sums(const Vec (&vectors)[kLines], float* out) {
  if constexpr (kLines == 4 && kLanes == 16) {
    Vec v = fold<kLanes / 4>(fold<kLanes / 2>(vectors[0], vectors[2]), fold<kLanes / 2>(vectors[1], vectors[3]));
    v += shuffle<Swap<2>>(v, v);
    v += shuffle<Swap<1>>(v, v);
    v = shuffle<EveryFourth>(v, v);
    std::memcpy(out, &v, kLines * sizeof(float));
  } else {
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) out[line] = sum(vectors[line]);
  }
}

// kLines neighbouring rows of a weight against the rows of `out`, kCount at a time and the rest in one go.
// A row's result does not depend on which others are with it.
template <int kLines, int kCount, class T, class X>
OSLO_FUNCTION void multiply_lines(const T* lines, int64_t pitch, int64_t depth, const X* x, int64_t x_pitch, Rows out) {
  constexpr int kStep = sizeof(Bits) / sizeof(X), kLine = 64 / sizeof(T);
  // Memory is asked for in the order in which it lies, beyond the rows that are being read.
  const T* ahead = lines + std::max<int64_t>(kLines * pitch, 4096 / sizeof(T));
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
      for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + i * kLines + line * kLine, 0, 2);
#pragma GCC unroll 8
      for (int part = 0; part < kLine; part += kStep) add(i + part, kStep);
    }
    for (; i < depth; i += kStep) add(i, std::min<int64_t>(kStep, depth - i));
#pragma GCC unroll 4
    for (int row = 0; row < kCount; ++row) store_sums(sums[row], out[row]);
  }
  if constexpr (kCount > 1) multiply_lines<kLines, kCount - 1>(lines, pitch, depth, x, x_pitch, out);
}

// Sets the columns of `out` from `begin` to `end`, for a weight that is stored by rows.
template <class T, class X>
void multiply_by_rows(const View& weight, const X* x, int64_t x_pitch, int64_t begin, int64_t end, Rows out) {
  constexpr int kLines = kLanes == 16 ? 4 : 3, kCount = kLanes == 16 ? 4 : 3;  // as many as there are registers for
  int64_t line = begin;
  for (; line + kLines <= end; line += kLines)
    multiply_lines<kLines, kCount>(weight.row<T>(line), weight.pitch, weight.cols, x, x_pitch,
                                   out.columns(line, kLines));
  for (; line < end; ++line)
    multiply_lines<1, 1>(weight.row<T>(line), weight.pitch, weight.cols, x, x_pitch, out.columns(line, 1));
}

}  // namespace oslo::decode
