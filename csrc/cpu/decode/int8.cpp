#include "int8.h"

#include <sys/mman.h>

#include <cmath>

#include "blocking.h"

namespace oslo::decode {
namespace {

using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using PairBytes = int8_t __attribute__((vector_size(2 * kLanes)));

OSLO_FUNCTION Shorts widen_pairs(const void* pairs) {
  const PairBytes bytes = read<PairBytes>(pairs, sizeof(PairBytes));
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtepi8_epi16((__m256i)bytes);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtepi8_epi16((__m128i)bytes);
#else
  return __builtin_convertvector(bytes, Shorts);
#endif
}

// Adds to each lane the dot product of that lane's pair with `pair`.
OSLO_FUNCTION Integers add_pairs(Integers sums, Shorts weights, const int16_t* pair) {
#ifdef __AVX2__
  int32_t word;
  std::memcpy(&word, pair, sizeof word);
#if defined(__AVX512VNNI__)
  sums = (Integers)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(word));
#elif defined(__AVX512F__)
  sums += (Integers)_mm512_madd_epi16((__m512i)weights, _mm512_set1_epi32(word));
#else
  sums += (Integers)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(word));
#endif
  asm("" : "+v"(sums));  // or the compiler reorders the sum, and runs out of registers
  return sums;
#else
  return sums + ((Integers)((Bits)weights << 16) >> 16) * pair[0] + ((Integers)weights >> 16) * pair[1];
#endif
}

// The nearest integers, in the low bits of each lane.
OSLO_FUNCTION Bits rounded(Vec v) { return (Bits)(v + 0x1.8p23f); }

// One group, and the largest of its magnitudes, which is NaN if any value is not finite.
struct Group {
  Vec parts[kGroup / kLanes];

  OSLO_INLINE float largest_magnitude() const {
    Vec top{}, zeros{};
    for (const Vec& part : parts) {
      top = larger(top, larger(part, -part));
      zeros += part * 0.f;
    }
    return largest(top) + sum(zeros);
  }
};

template <class T>
OSLO_FUNCTION Group load_group(const T* values, int64_t count) {
  Group group{};
  for_vectors(std::min<int64_t>(count, kGroup),
              [&](int64_t i, int n) OSLO_INLINE { group.parts[i / kLanes] = load(values + i, n); });
  return group;
}

float inverse_or_zero(float scale) { return scale > 1e-37f ? 1 / scale : 0; }

}  // namespace

template <class T>
void quantize_input(const T* values, int64_t count, Int16Group* out) {
  for (int64_t start = 0; start < count; start += kGroup, ++out) {
    const Group group = load_group(values + start, count - start);
    out->scale = group.largest_magnitude() / 32767;
    const float inverse = inverse_or_zero(out->scale);
    for (int part = 0; part < kGroup / kLanes; ++part) {
      const Halves integers = __builtin_convertvector(rounded(group.parts[part] * inverse), Halves);
      write(out->values + part * kLanes, sizeof integers, integers);
    }
  }
}

template void quantize_input(const float*, int64_t, Int16Group*);
template void quantize_input(const BFloat16*, int64_t, Int16Group*);

void Int8Matrix::Unmap::operator()(Tile* tiles) const { munmap(tiles, bytes); }

Int8Matrix::Int8Matrix(View weight)
    : rows_(weight.rows), cols_(weight.cols), panels_(ceil_div(rows_, kLanes)), groups_(ceil_div(cols_, kGroup)) {
  void* memory = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes(), MADV_HUGEPAGE);
#endif
  tiles_ = {static_cast<Tile*>(memory), Unmap{size_t(bytes())}};
  const int runs = threads_for(panels_, weight.rows * weight.cols);
  in_parallel(runs, [&](int run) {
    for (int64_t panel = panels_ * run / runs; panel < panels_ * (run + 1) / runs; ++panel)
      with_type(weight, [&](auto type) { fill<decltype(type)>(weight, panel); });
  });
}

template <class T>
void Int8Matrix::fill(const View& weight, int64_t panel) {
  const int lanes = std::min<int64_t>(kLanes, weight.rows - panel * kLanes);
  const int64_t step = weight.stride[3];
  for (int64_t index = 0; index < groups_; ++index) {
    Tile& tile = tiles_[panel * groups_ + index];
    const int64_t count = std::min<int64_t>(kGroup, weight.cols - index * kGroup);
    for (int lane = 0; lane < lanes; ++lane) {
      const T* values = weight.row<T>(panel * kLanes + lane) + index * kGroup * step;
      T gathered[kGroup];
      for (int i = 0; step != 1 && i < count; ++i) gathered[i] = values[i * step];
      const Group group = load_group(step == 1 ? values : gathered, count);

      // The scale is rounded up to bf16 first, so that its own rounding adds no error and no integer exceeds 127.
      const Bits scale = ((Bits)splat(group.largest_magnitude() / 127) + 0xffff) & 0xffff0000;
      tile.scales[lane].bits = scale[0] >> 16;
      const float inverse = inverse_or_zero(((Vec)scale)[0]);
      uint32_t integers[kGroup];
      for (int i = 0; i < kGroup; i += kLanes)
        write(integers + i, sizeof(Bits), rounded(group.parts[i / kLanes] * inverse));
      for (int i = 0; i < kGroup; ++i) tile.pairs[i / 2][lane][i % 2] = int8_t(integers[i]);
    }
  }
}

// kPanels panels, from `first` on, against the kCount rows of `out`. It calls prefetch(the first panel's tile, pair)
// before each pair of a group.
template <int kPanels, int kCount, class Prefetch>
OSLO_FUNCTION void Int8Matrix::multiply_panels(const Int16Group* x, int64_t first, int64_t end, Rows out,
                                               Prefetch prefetch) const {
  const int64_t groups = groups_;
  const Tile* tiles = &tiles_[first * groups];
  Vec totals[kCount][kPanels] = {};
  for (const Tile* last = tiles + groups; tiles != last; ++tiles, ++x) {
    Integers sums[kCount][kPanels] = {};
#pragma GCC unroll 16
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      prefetch(tiles, pair);
      Shorts weights[kPanels];
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel) weights[panel] = widen_pairs(tiles[panel * groups].pairs[pair]);
#pragma GCC unroll 6
      for (int row = 0; row < kCount; ++row) {
#pragma GCC unroll 4
        for (int panel = 0; panel < kPanels; ++panel)
          sums[row][panel] = add_pairs(sums[row][panel], weights[panel], x[row * groups].values + 2 * pair);
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      const Vec scales = load(tiles[panel * groups].scales, kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < kCount; ++row)
        totals[row][panel] += __builtin_convertvector(sums[row][panel], Vec) * (scales * x[row * groups].scale);
    }
  }
  for (int panel = 0; panel < kPanels; ++panel) {
    const int64_t column = (first + panel) * kLanes;
    for (int row = 0; row < kCount; ++row)
      store(out[row] + column, std::min<int64_t>(kLanes, end - column), totals[row][panel]);
  }
}

// As in dot.h, a few rows stream the weights, and more rows pass over panels that stay in the cache.
void Int8Matrix::multiply(const Int16Group* x, int64_t begin, int64_t end, Rows out) const {
  constexpr int kPanels = kTileVectors, kFewRows = 4;
  int64_t first = begin / kLanes;
  const int64_t last = ceil_div(end, kLanes);
  for (; out.count > kFewRows && first + kPanels <= last; first += kPanels) {
    const int64_t following = std::min<int64_t>(kPanels, panels_ - first - kPanels) * groups_ * sizeof(Tile);
    Lookahead next(tiles_.get() + (first + kPanels) * groups_, following, tiles_in(out.count) * groups_ * kGroup / 2);
    for_row_tiles<kTileRows / 2>(out.count, [&](int64_t row, auto count) {
      Lookahead ahead = next;  // a copy stays in registers
      multiply_panels<kPanels, count()>(x + row * groups_, first, end, out.rows(row, count()),
                                        [&](const Tile*, int) OSLO_INLINE { ahead.advance(); });
      next = ahead;
    });
  }

  const auto prefetch = [](const Tile* tile, int pair) OSLO_INLINE {
    const char* ahead = reinterpret_cast<const char*>(tile) + kBytesAhead;
    const size_t offset = pair * sizeof(Tile::pairs[0]);
    if (offset % 64 == 0) __builtin_prefetch(ahead + offset);
    if (pair == kGroup / 2 - 1) __builtin_prefetch(ahead + sizeof(Tile::pairs));
  };
  for_row_tiles<1>(out.count, [&](int64_t row, auto count) {
    for (int64_t panel = first; panel < last; ++panel)
      multiply_panels<1, count()>(x + row * groups_, panel, end, out.rows(row, count()), prefetch);
  });
}

void Int8Matrix::widen_row(int64_t row, float* out) const {
  const int lane = row % kLanes;
  for (int64_t index = 0; index < groups_; ++index) {
    const Tile& tile = tiles_[row / kLanes * groups_ + index];
    const float scale = load(tile.scales + lane, 1)[0];
    for (int i = 0; i < kGroup; ++i) out[index * kGroup + i] = scale * tile.pairs[i / 2][lane][i % 2];
  }
}

}  // namespace oslo::decode
