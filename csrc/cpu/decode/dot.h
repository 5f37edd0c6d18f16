// Dot products of a matrix's rows, called lines, with some inputs. The matrix is read once, where it lies. Each sum
// is taken in one order, so an input's result does not depend on how many others are with it.
#pragma once

#include "blocking.h"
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
    store(out, kLines, shuffle<EveryFourth>(v, v));
  } else {
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) out[line] = sum(vectors[line]);
  }
}

// Sets kLines columns of `out`, from `first` on, for its kCount rows. It calls prefetch(offset) before each cache line
// of the depth.
template <int kLines, int kCount, class T, class X, class Prefetch>
OSLO_FUNCTION void multiply_lines(const View& weight, int64_t first, const X* x, int64_t x_pitch, Rows out,
                                  Prefetch prefetch) {
  constexpr int kStep = sizeof(Bits) / sizeof(X), kLine = 64 / sizeof(T);
  const int64_t pitch = weight.pitch, depth = weight.cols;
  const T* lines = static_cast<const T*>(weight.data) + first * pitch;
  Vec sums[kCount][kLines] = {};
  const auto add = [&](int64_t i, int n) OSLO_INLINE {
    Bits weights[kLines];
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) weights[line] = load_words<T, X>(lines + line * pitch + i, n);
#pragma GCC unroll 6
    for (int row = 0; row < kCount; ++row) {
      const Bits inputs = in_register(load_words<X, X>(x + row * x_pitch + i, n));
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line)
        sums[row][line] = multiply_add<X>(inputs, weights[line], sums[row][line]);
    }
  };
  int64_t i = 0;
  for (; i + kLine <= depth; i += kLine) {
    prefetch(i);
#pragma GCC unroll 8
    for (int part = 0; part < kLine; part += kStep) add(i + part, kStep);
  }
  for (; i < depth; i += kStep) add(i, std::min<int64_t>(kStep, depth - i));
#pragma GCC unroll 6
  for (int row = 0; row < kCount; ++row) store_sums(sums[row], out[row] + first);
}

// For a few inputs, where memory sets the pace. Reads the lines from `begin` to `end` in order, kLines at a time.
template <int kLines, class T, class X>
void stream_lines(const View& weight, const X* x, int64_t x_pitch, int64_t begin, int64_t end, Rows out) {
  for_row_tiles<1>(out.count, [&](int64_t row, auto count) {
    for (int64_t first = begin; first < end; first += kLines) {
      const T* ahead = weight.row<T>(first) + kBytesAhead / sizeof(T);
      const auto prefetch = [&](int64_t i) OSLO_INLINE {
#pragma GCC unroll 4
        for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + line * weight.pitch + i);
      };
      multiply_lines<kLines, count(), T>(weight, first, x + row * x_pitch, x_pitch, out.rows(row, count()), prefetch);
    }
  });
}

constexpr int64_t kPanelLines = 16;

// For more inputs, where arithmetic sets the pace. The panel of lines from `begin` on stays in the cache while the
// inputs pass over it, and meanwhile the next comes from memory.
template <class T, class X>
void multiply_panel(const View& weight, const X* x, int64_t x_pitch, int64_t begin, Rows out) {
  const int64_t end = begin + kPanelLines;
  const int64_t steps = tiles_in(out.count) * (kPanelLines / kTileVectors) * (weight.cols * sizeof(T) / 64);
  Lookahead next(weight.row<T>(end), std::min(kPanelLines, weight.rows - end) * weight.pitch * sizeof(T), steps);
  for_row_tiles<kTileRows / 2>(out.count, [&](int64_t row, auto count) {
    Lookahead ahead = next;  // a copy stays in registers
    for (int64_t first = begin; first < end; first += kTileVectors) {
      multiply_lines<kTileVectors, count(), T>(weight, first, x + row * x_pitch, x_pitch, out.rows(row, count()),
                                               [&](int64_t) OSLO_INLINE { ahead.advance(); });
    }
    next = ahead;
  });
}

// Sets the columns of `out` from `begin` to `end`, for a weight that is stored by rows.
template <class T, class X>
void multiply_by_rows(const View& weight, const X* x, int64_t x_pitch, int64_t begin, int64_t end, Rows out) {
  constexpr size_t kShortLine = 512;  // bytes. Such lines gain from adding up their lanes together
  if (out.count > kTileRows) {
    for (; begin + kPanelLines <= end; begin += kPanelLines) multiply_panel<T>(weight, x, x_pitch, begin, out);
  } else if (weight.cols * sizeof(T) <= kShortLine) {
    const int64_t first_left = end - (end - begin) % kTileVectors;
    stream_lines<kTileVectors, T>(weight, x, x_pitch, begin, first_left, out);
    begin = first_left;
  }
  if (begin < end) stream_lines<1, T>(weight, x, x_pitch, begin, end, out);
}

}  // namespace oslo::decode
