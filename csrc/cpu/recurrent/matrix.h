// Small fp32 matrices that stay in the cache, and their products. Operands are rounded to bf16 where the inputs are
// bf16 and the CPU multiplies it; sums are always fp32. Unlike tile.h's, these tiles divide powers of two and skip
// triangles.
#pragma once

#include "../tile.h"

namespace oslo::recurrent {

constexpr int kRows = kLanes == 16 ? 8 : 4, kCols = 2 * kLanes;  // of a tile

// Both sizes are multiples of kCols.
struct Matrix {
  float* data;
  int64_t rows, cols, pitch;

  OSLO_INLINE float* operator[](int64_t row) const { return data + row * pitch; }
  OSLO_INLINE Vec& operator()(int64_t row, int64_t col) const { return *reinterpret_cast<Vec*>((*this)[row] + col); }

  // Calls body(row, col) for each vector.
  template <class Body>
  OSLO_INLINE void each(Body body) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; col += kCols) {
        body(row, col);
        body(row, col + kLanes);
      }
    }
  }

  void clear() const { std::fill_n(data, rows * pitch, 0.f); }
};

// The sum of term(col) over the vectors of one of a matrix's rows.
template <class Term>
OSLO_FUNCTION float sum_along(const Matrix& matrix, Term term) {
  Vec even{}, odd{};
  for (int64_t col = 0; col < matrix.cols; col += kCols) {
    even += term(col);
    odd += term(col + kLanes);
  }
  return sum(even + odd);
}

// Keeps the lanes of the vector at `col` whose columns are below `end`.
OSLO_FUNCTION Vec before(int64_t end, int64_t col, Vec v) {
  return lane_index() + uint32_t(col) < uint32_t(end) ? v : Vec{};
}

// Hands out memory that the thread keeps from call to call, with whatever it last held. A thread has one at a time.
class Arena {
 public:
  template <class T = float>
  T* take(int64_t count) {
    static_assert(sizeof(T) == sizeof(float));
    if (taken_ == blocks_.size()) blocks_.emplace_back();
    return blocks_[taken_++].get<T>(count);
  }

  Matrix matrix(int64_t rows, int64_t cols) {
    rows = round_up(rows, kCols), cols = round_up(cols, kCols);
    return {take(rows * padded(cols)), rows, cols, padded(cols)};
  }

 private:
  static inline thread_local std::vector<Scratch> blocks_;
  size_t taken_ = 0;
};

// Asks for memory a little at a time, between tiles: a burst of requests would stall the products behind it.
class Prefetcher {
 public:
  void add(const void* first, int64_t rows, int64_t bytes, int64_t pitch) {
    if (rows > 0) regions_.push_back({static_cast<const char*>(first), rows, bytes, pitch});
  }

  OSLO_INLINE void advance(int64_t bytes) {
    while (bytes > 0 && next_ < regions_.size()) {
      Region& region = regions_[next_];
      for (int64_t at = 0; at < region.bytes; at += 64) __builtin_prefetch(region.row + at, 0, 2);
      bytes -= region.bytes;
      region.row += region.pitch;
      if (--region.rows == 0) ++next_;
    }
  }

  void clear() { regions_.clear(), next_ = 0; }

 private:
  struct Region {
    const char* row;
    int64_t rows, bytes, pitch;
  };
  std::vector<Region> regions_;
  size_t next_ = 0;
};

// An operand: word w of line i is data[i * line_step + w * word_step]. A right one's line_step is 1.
// A right one without words stands for zeros.
struct Factor {
  const uint32_t* data;
  int64_t line_step, word_step, words;

  OSLO_INLINE Bits at(int64_t line, int64_t word) const {
    return *reinterpret_cast<const Bits*>(data + line + word * word_step);
  }

  // Of a right operand.
  void prefetch(Prefetcher& prefetcher) const { prefetcher.add(data, words, 4 * word_step, 4 * word_step); }
};

// Room for one operand at a time. Each method packs a matrix of the given shape whose vectors are source(row, col).
template <class T>
class Packer {
 public:
  Packer(Arena& arena, int64_t rows, int64_t cols) {
    rows = round_up(rows, kCols), cols = round_up(cols, kCols);
    data_ = arena.take<uint32_t>((rows * cols / kPerWord<T>)+kLanes * std::max(rows, cols));
  }

  // M in M x.
  template <class Source>
  Factor left(Matrix shape, Source source) const {
    const int64_t words = shape.cols / kPerWord<T>, pitch = padded(words);
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t word = 0; word < words; word += kLanes) vector(row * pitch + word) = along_row(source, row, word);
    }
    return {data_, pitch, 1, words};
  }

  // M in x M, or M' in M' x.
  template <class Source>
  Factor by_columns(Matrix shape, Source source) const {
    const int64_t words = shape.rows / kPerWord<T>, pitch = padded(shape.cols);
    for (int64_t word = 0; word < words; ++word) {
#pragma GCC unroll 2
      for (int64_t col = 0; col < shape.cols; col += kLanes)
        vector(word * pitch + col) = down_columns(source, word, col);
    }
    return {data_, 1, pitch, words};
  }

  // M' in x M'.
  Factor transposed(Matrix source) const {
    const int64_t words = source.cols / kPerWord<T>, pitch = padded(source.rows);
    for (int64_t row = 0; row < source.rows; row += kLanes) {
      for (int64_t word = 0; word < words; word += kLanes) {
        Bits square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = along_row(source, row + i, word);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) vector((word + i) * pitch + row) = square[i];
      }
    }
    return {data_, 1, pitch, words};
  }

  Factor left(Matrix source) const { return left(source, source); }
  Factor by_columns(Matrix source) const { return by_columns(source, source); }

 private:
  OSLO_INLINE Bits& vector(int64_t offset) const { return *reinterpret_cast<Bits*>(data_ + offset); }

  template <class Source>
  OSLO_FUNCTION static Bits along_row(const Source& source, int64_t row, int64_t word) {
#ifdef __AVX512BF16__
    if constexpr (kPerWord<T> == 2)
      return (Bits)_mm512_cvtne2ps_pbh(source(row, 2 * word + kLanes), source(row, 2 * word));
#endif
    return (Bits)source(row, word);
  }

  template <class Source>
  OSLO_FUNCTION static Bits down_columns(const Source& source, int64_t word, int64_t col) {
#ifdef __AVX512BF16__
    if constexpr (kPerWord<T> == 2) {
      const Bits zip = lane_index() | (lane_index() + kLanes) << 16;
      const auto rows = _mm512_cvtne2ps_pbh(source(2 * word + 1, col), source(2 * word, col));
      return (Bits)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)rows);
    }
#endif
    return (Bits)source(word, col);
  }

  uint32_t* data_;
};

enum class Triangle {
  kNone,
  kLowerLeft,    // the left operand is zero above its diagonal
  kUpperLeft,    // or below it
  kLowerResult,  // what lies above the result's diagonal is not wanted, and is left undefined
};

template <class T>
class Products {
 public:
  Prefetcher upcoming;

  // out = a b.
  void set(const Matrix& out, const Factor& a, const Factor& b, Triangle triangle = Triangle::kNone) {
    multiply(out, a, b, triangle, [](int64_t, const Vec&, Vec product) OSLO_INLINE { return product; });
  }

  // out += a b.
  void add(const Matrix& out, const Factor& a, const Factor& b, Triangle triangle = Triangle::kNone) {
    multiply(out, a, b, triangle, [](int64_t, Vec old, Vec product) OSLO_INLINE { return old + product; });
  }

  // out = out with each row times its factor, + a b.
  void scale_and_add(const Matrix& out, const float* factors, const Factor& a, const Factor& b,
                     Triangle triangle = Triangle::kNone) {
    multiply(out, a, b, triangle,
             [=](int64_t row, Vec old, Vec product) OSLO_INLINE { return old * factors[row] + product; });
  }

 private:
  template <class Combine>
  __attribute__((noinline)) void multiply(Matrix out, Factor a, Factor b, Triangle triangle, Combine combine) {
    constexpr int64_t kPrefetchedPerWord = 8;  // bytes
    for (int64_t row = 0; row < out.rows; row += kRows) {
      const int64_t begin = triangle == Triangle::kUpperLeft ? row / kPerWord<T> : 0;
      const int64_t end = triangle == Triangle::kLowerLeft ? (row + kRows) / kPerWord<T> : b.words;
      const int64_t cols = triangle == Triangle::kLowerResult ? row + kRows : out.cols;
      for (int64_t col = 0; col < cols; col += kCols) {
        upcoming.advance((end - begin) * kPrefetchedPerWord);
        Vec totals[kRows][2] = {};
        const uint32_t* left = a.data + row * a.line_step + begin * a.word_step;
        for (int64_t word = begin; word < end; ++word, left += a.word_step) {
          const Bits right[2] = {b.at(col, word), b.at(col + kLanes, word)};
#pragma GCC unroll 8
          for (int i = 0; i < kRows; ++i) {
            const Bits spread = Bits{} + left[i * a.line_step];
            totals[i][0] = multiply_add<T>(spread, right[0], totals[i][0]);
            totals[i][1] = multiply_add<T>(spread, right[1], totals[i][1]);
          }
        }
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kRows; ++i) {
          Vec& target = out(row + i / 2, col + i % 2 * kLanes);
          target = combine(row + i / 2, target, totals[i / 2][i % 2]);
        }
      }
    }
  }
};

}  // namespace oslo::recurrent
