// How the step's products go through their rows and ask for their weights, whichever form those have.
#pragma once

#include "../tile.h"

namespace oslo::decode {

// A thread reads its weights as one stream, and asks for them this far ahead. Its part of a small matrix is too short
// for several streams: on a Zen 5, four of them come a fifth slower than one.
constexpr int64_t kBytesAhead = 4096;

constexpr int64_t tiles_in(int64_t rows) { return ceil_div(rows, kTileRows); }

// Calls body(value), with the value as a constant. It lies between kLeast and kMost.
template <int kLeast, int kMost, class Body>
OSLO_FUNCTION void with_constant(int64_t value, Body body) {
  if (value == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > kLeast) with_constant<kLeast, kMost - 1>(value, body);
}

// Calls body(first row, count) for tiles of nearly equal height, which are as high as there are registers for. `count`
// is a constant. There are at least kLeast rows, and that is at most half a tile.
template <int kLeast, class Body>
OSLO_FUNCTION void for_row_tiles(int64_t rows, Body body) {
  for (int64_t row = 0, tiles = tiles_in(rows); tiles > 0; --tiles) {
    const int64_t count = tiles == 1 ? rows - row : ceil_div(rows - row, tiles);
    with_constant<kLeast, kTileRows>(count, [&](auto constant) OSLO_INLINE { body(row, constant); });
    row += count;
  }
}

// Asks memory for a stretch at an even pace, over so many steps of other work. Asked for at once, it would stall that.
class Lookahead {
 public:
  OSLO_INLINE Lookahead(const void* start, int64_t bytes, int64_t steps)
      : at_(static_cast<const char*>(start)), pace_(steps ? ceil_div(bytes, 2 * steps) : 0) {}

  OSLO_INLINE void advance() {
    __builtin_prefetch(at_, 0, 2);
    __builtin_prefetch(at_ + pace_, 0, 2);
    at_ += 2 * pace_;
  }

 private:
  const char* at_;
  int64_t pace_;
};

// Keeps the compiler from loading the value again for each use.
template <class V>
OSLO_FUNCTION V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

}  // namespace oslo::decode
