// The parts of a matrix product: packing operands, and multiplying them a register tile at a time.
//
// Packed operands are arrays of 32-bit words. A word is one float or, where the CPU multiplies bf16 itself, two
// neighbours along the depth: the dimension that the product sums over. A line is a row of `a` or a column of `b`.
#pragma once

#include <type_traits>

#include "rows.h"

namespace oslo {

using Word = uint32_t __attribute__((may_alias));

constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kTileCols = kTileVectors * kLanes;

// What the words of an operand of type T hold.
#ifdef __AVX512BF16__
template <class T>
using Packed = T;
#else
template <class T>
using Packed = float;
#endif

template <class T>
constexpr int kPerWord = 4 / sizeof(Packed<T>);

template <class T>
constexpr int64_t words_in(int64_t depth) {
  return ceil_div(depth, kPerWord<T>);
}

// Either the elements of a line are neighbours in memory, or else the lines are.
template <class T>
struct Operand {
  const T* data;
  int64_t lines, depth, pitch;
  bool is_transposed;

  Operand part(int64_t line, int64_t line_count, int64_t start, int64_t count) const {
    const int64_t offset = is_transposed ? start * pitch + line : line * pitch + start;
    return {data + offset, std::min(line_count, lines - line), std::min(count, depth - start), pitch, is_transposed};
  }
};

OSLO_FUNCTION void transpose(Bits (&v)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Bits zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(v[i], v[i + kLanes / 2]);
      zipped[2 * i + 1] = shuffle<Zip<1>>(v[i], v[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) v[i] = zipped[i];
  }
}

// A square of words, a vector for each row of the source. What lies past `rows` and `cols` is zero.
template <bool kIsTransposed, class T>
OSLO_FUNCTION void read_square(const T* source, int64_t pitch, int rows, int cols, Bits (&v)[kLanes]) {
  constexpr int kRows = kIsTransposed ? kPerWord<T> * kLanes : kLanes;
  const auto row = [=](int index) OSLO_INLINE {
    if (index >= rows) return Bits{};
    const T* start = source + index * pitch;
    __builtin_prefetch(start + kRows * pitch, 0, 2);  // the hardware does not follow so many short rows
    if constexpr (kPerWord<T> == 2 && !kIsTransposed) return read<Bits>(start, 2 * cols);
    return (Bits)load(start, cols);
  };
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) v[i] = kRows == kLanes ? row(i) : row(2 * i) >> 16 | row(2 * i + 1);
}

// Calls put(line, word, vectors) for each square. With `kByWord`, a vector holds one word of neighbouring lines;
// otherwise, neighbouring words of one line.
template <bool kByWord, bool kIsTransposed, class T, class Put>
void for_squares(Operand<T> source, Put put) {
  constexpr int kDepth = kPerWord<T> * kLanes;
  constexpr int kRows = kIsTransposed ? kDepth : kLanes, kCols = kIsTransposed ? kLanes : kDepth;
  const int64_t rows = kIsTransposed ? source.depth : source.lines, cols = kIsTransposed ? source.lines : source.depth;
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t col = 0; col < cols; col += kCols) {
      const T* corner = source.data + row * source.pitch + col;
      const auto copy = [&](int height, int width) OSLO_INLINE {
        Bits v[kLanes];
        read_square<kIsTransposed>(corner, source.pitch, height, width, v);
        if (kByWord != kIsTransposed) transpose(v);
        put(kIsTransposed ? col : row, (kIsTransposed ? row : col) / kPerWord<T>, v);
      };
      if (row + kRows <= rows && col + kCols <= cols) {
        copy(kRows, kCols);
      } else {
        copy(std::min<int64_t>(kRows, rows - row), std::min<int64_t>(kCols, cols - col));
      }
    }
  }
}

// Packs whole squares, so the target needs room for lines and words rounded up to kLanes.
template <bool kByWord, class T>
void pack(Operand<T> source, Word* target, int64_t pitch, int64_t panel_pitch) {
  const auto put = [=](int64_t line, int64_t word, const Bits(&v)[kLanes]) OSLO_INLINE {
    Word* corner = target + (kByWord ? line / kTileCols * panel_pitch + word * pitch + line % kTileCols
                                     : line * pitch + word);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) write(corner + i * pitch, sizeof(Bits), v[i]);
  };
  source.is_transposed ? for_squares<kByWord, true>(source, put) : for_squares<kByWord, false>(source, put);
}

// The left operand of a product: word w of line i is data[i * line_step + w * word_step].
struct Left {
  const Word* data;
  int64_t line_step, word_step;
};

// The right operand, in panels of kTileCols lines: word w of a panel's line j is panel[w * kTileCols + j].
struct Right {
  const Word* data;
  int64_t panel_pitch;

  Right from(int64_t line, int64_t word) const {
    return {data + line / kTileCols * panel_pitch + word * kTileCols, panel_pitch};
  }
};

// An odd number of vectors, so that rows do not compete for the same sets of the cache.
constexpr int64_t padded(int64_t words) { return (ceil_div(words, kLanes) | 1) * kLanes; }

template <class T>
Left pack_left(Operand<T> source, Scratch& scratch) {
  const int64_t pitch = padded(words_in<T>(source.depth));
  Word* target = scratch.get<Word>((source.lines + kLanes + kTileRows) * pitch);
  pack<false>(source, target, pitch, 0);
  return {target, pitch, 1};
}

template <class T>
Right pack_right(Operand<T> source, Scratch& scratch) {
  const int64_t panel_pitch = round_up(words_in<T>(source.depth), kLanes) * kTileCols;
  Word* target = scratch.get<Word>(ceil_div(source.lines, kTileCols) * panel_pitch);
  pack<true>(source, target, kTileCols, panel_pitch);
  return {target, panel_pitch};
}

template <class T>
OSLO_FUNCTION Vec multiply_add(Bits a, Bits b, Vec total) {
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b);
#endif
  return total + (Vec)a * (Vec)b;
}

// Asks memory for an operand that will be packed next, one cache line at a time, while a product keeps the core busy.
class NextOperand {
 public:
  NextOperand() = default;

  template <class T>
  explicit NextOperand(Operand<T> source)
      : row_(reinterpret_cast<const char*>(source.data)),
        rows_(source.lines > 0 && source.depth > 0 ? (source.is_transposed ? source.depth : source.lines) : 0),
        bytes_(sizeof(T) * (source.is_transposed ? source.lines : source.depth)),
        pitch_(sizeof(T) * source.pitch) {}

  OSLO_INLINE void advance() {
    if (!rows_) return;
    __builtin_prefetch(row_ + offset_, 0, 2);
    offset_ += 64;
    if (offset_ < bytes_) return;
    offset_ = 0;
    row_ += pitch_;
    --rows_;
  }

 private:
  const char* row_ = nullptr;
  int64_t rows_ = 0, bytes_ = 0, pitch_ = 0, offset_ = 0;
};

// Sets the first `kVectors` vectors in each row of a tile of `out` to the product, or adds the product to them.
template <class T, int kVectors = kTileVectors>
__attribute__((noinline)) void multiply_tile(Left a, const Word* b, int64_t words, float* out, int64_t pitch,
                                             bool adds, NextOperand* next = nullptr) {
  NextOperand ahead = next ? *next : NextOperand();  // a copy stays in registers
  Vec totals[kTileRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kVectors; ++i) totals[i / kVectors][i % kVectors] = Vec{};
  const Word* left = a.data;
  const auto add_word = [&]() OSLO_INLINE {
    Bits right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = read<Bits>(b + j * kLanes, sizeof(Bits));
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
      const Bits word = Bits{} + left[i * a.line_step];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) totals[i][j] = multiply_add<T>(word, right[j], totals[i][j]);
    }
    b += kTileCols;
    left += a.word_step;
  };
  for (int64_t pairs = words / 2; pairs > 0; --pairs) {
    ahead.advance();
    add_word();
    add_word();
  }
  if (words % 2) add_word();
  if (next) *next = ahead;
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kVectors; ++i) {
    float* target = out + i / kVectors * pitch + i % kVectors * kLanes;
    const Vec total = totals[i / kVectors][i % kVectors];
    store(target, kLanes, adds ? total + load(target, kLanes) : total);
  }
}

// The same for operands that are in the cache together. `out` needs room for whole tiles.
template <class T>
void multiply(Left a, int64_t rows, Right b, int64_t cols, int64_t words, float* out, int64_t pitch, bool adds) {
  constexpr int64_t kWordsInL1 = 24 * 1024 / (4 * kTileCols);
  for (int64_t col = 0; col < cols; col += kTileCols) {
    for (int64_t word = 0; word == 0 || word < words; word += kWordsInL1) {
      for (int64_t row = 0; row < rows; row += kTileRows) {
        const Left strip{a.data + row * a.line_step + word * a.word_step, a.line_step, a.word_step};
        multiply_tile<T>(strip, b.from(col, word).data, std::min(kWordsInL1, words - word), out + row * pitch + col,
                         pitch, adds || word > 0);
      }
    }
  }
}

}  // namespace oslo
