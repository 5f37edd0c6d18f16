// A vector of floats as wide as the instruction set being compiled for, on the compiler's vector extensions.
#pragma once

#include <cstring>
#include <utility>

#ifdef __AVX2__
// GCC 12 takes the undefined lanes in its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "../common/view.h"

#define OSLO_INLINE __attribute__((always_inline))

namespace oslo {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Real = Vec;

struct BFloat16 {
  uint16_t bits;
};

OSLO_FUNCTION Vec splat(float value) { return value - Vec{}; }

template <uint32_t... kLane>
OSLO_FUNCTION Bits count_up(std::integer_sequence<uint32_t, kLane...>) {
  return Bits{kLane...};
}

OSLO_FUNCTION Bits lane_index() { return count_up(std::make_integer_sequence<uint32_t, kLanes>{}); }

// Keeps the first `n` lanes and fills the others.
OSLO_FUNCTION Vec first(int n, Vec v, float fill = 0) {
  return n == kLanes ? v : (lane_index() < uint32_t(n) ? v : splat(fill));
}

// The first `bytes` of a V, and zeros after them.
template <class V>
OSLO_FUNCTION V read(const void* source, int bytes) {
  V v{};
  if (__builtin_expect(bytes == sizeof(V), 1)) {
    std::memcpy(&v, source, sizeof(V));
    return v;
  }
#ifdef __AVX512F__
  const uint64_t wanted = (uint64_t(1) << bytes) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(wanted, source);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(wanted, source);
  if constexpr (sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(wanted, source);
#endif
  V part{};
  std::memcpy(&part, source, size_t(bytes) % sizeof(V));
  return part;
}

template <class V>
OSLO_FUNCTION void write(void* target, int bytes, V v) {
  if (__builtin_expect(bytes == sizeof(V), 1)) return (void)std::memcpy(target, &v, sizeof(V));
#ifdef __AVX512F__
  const uint64_t wanted = (uint64_t(1) << bytes) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(target, wanted, (__m512i)v);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(target, wanted, (__m256i)v);
#endif
  const V part = v;
  std::memcpy(target, &part, size_t(bytes) % sizeof(V));
}

OSLO_FUNCTION Bits widen(Halves h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

OSLO_FUNCTION Halves to_bfloat16(Vec v) {
#ifdef __AVX512BF16__
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  const Bits bits = (Bits)v;
  const Bits nearest_even = ((bits + 0x7fff + ((bits >> 16) & 1)) | (Bits)(v != v)) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i words = (__m256i)nearest_even;
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#else
  return __builtin_convertvector(nearest_even, Halves);
#endif
#endif
}

// Loads and stores touch `n` elements and no more. Lanes past `n` load as zero.
OSLO_FUNCTION Vec load(const float* source, int n) { return read<Vec>(source, 4 * n); }
OSLO_FUNCTION Vec load(const BFloat16* source, int n) { return (Vec)(widen(read<Halves>(source, 2 * n)) << 16); }
OSLO_FUNCTION void store(float* target, int n, Vec v) { write(target, 4 * n, v); }
OSLO_FUNCTION void store(BFloat16* target, int n, Vec v) { write(target, 2 * n, to_bfloat16(v)); }

// For a row that comes from memory: the hardware's own prefetching stops at the end of each page.
template <class T>
OSLO_FUNCTION Vec fetch(const T* source, int n) {
  __builtin_prefetch(source + 1024 / sizeof(T));
  return load(source, n);
}

// Calls body(offset, n) for each vector of a row. Inlining makes `n` a constant in all calls but the last.
template <class Body>
OSLO_FUNCTION void for_vectors(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, int(uint32_t(size - i) % kLanes));
}

// The same for a body with a long chain of arithmetic. Two vectors are computed before put(offset, n, result) stores
// either, which lets the compiler interleave their chains.
template <class Compute, class Put>
OSLO_FUNCTION void map_vectors(int64_t size, Compute compute, Put put) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    const auto a = compute(i, kLanes), b = compute(i + kLanes, kLanes);
    put(i, kLanes, a);
    put(i + kLanes, kLanes, b);
  }
  for_vectors(size - i, [&](int64_t at, int n) OSLO_INLINE { put(i + at, n, compute(i + at, n)); });
}

// Lane i of the result is lane Pattern::at(i) of `a` followed by `b`.
template <class Pattern, class V, uint32_t... kLane>
OSLO_FUNCTION V shuffle(V a, V b, std::integer_sequence<uint32_t, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits{Pattern::at(kLane)...});
#endif
}

template <class Pattern, class V>
OSLO_FUNCTION V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<uint32_t, kLanes>{});
}

template <uint32_t kDistance>
struct Swap {
  static constexpr uint32_t at(uint32_t lane) { return lane ^ kDistance; }
};

// Takes lanes from the first (0) or second (1) halves of two vectors in turn.
template <uint32_t kHalf>
struct Zip {
  static constexpr uint32_t at(uint32_t lane) { return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

OSLO_FUNCTION Vec larger(Vec a, Vec b) { return a > b ? a : b; }

template <uint32_t kDistance = kLanes / 2>
OSLO_FUNCTION float sum(Vec v) {
  if constexpr (kDistance == 0) return v[0];
  else return sum<kDistance / 2>(v + shuffle<Swap<kDistance>>(v, v));
}

template <uint32_t kDistance = kLanes / 2>
OSLO_FUNCTION float largest(Vec v) {
  if constexpr (kDistance == 0) return v[0];
  else return largest<kDistance / 2>(larger(v, shuffle<Swap<kDistance>>(v, v)));
}

// The sum of term(offset, n) over a row.
template <class Term>
OSLO_FUNCTION float sum_over(int64_t size, Term term) {
  Vec totals[2] = {};
  map_vectors(size, term, [&](int64_t, int, Vec v) OSLO_INLINE {
    std::swap(totals[0], totals[1]);
    totals[0] += v;
  });
  return sum(totals[0] + totals[1]);
}

// Of a finite number other than zero.
OSLO_FUNCTION Vec reciprocal(Vec x) {
#ifdef __AVX512F__
  const Vec guess = _mm512_rcp14_ps(x);
  return guess + guess * (1.f - x * guess);
#else
  return 1.f / x;
#endif
}

// For x under 88, within 2e-7. Results under 1e-30 are zero, so that no subnormal slows the product that follows.
OSLO_FUNCTION Vec exponential(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRound;
  const Vec power = shifted - kRound;
  const Vec r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
  // The polynomial of degree five with the least relative error on |r| <= ln(2) / 2.
  Vec series = r * 0.00829031171f + 0.0418979893f;
  series = series * r + 0.166676366f;
  series = series * r + 0.499991491f;
  series = series * r + 0.999999707f;
  series = series * r + 1.f;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-69), _CMP_NLT_UQ), series, power);
#else
  return x < -69.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
#endif
}

}  // namespace oslo
