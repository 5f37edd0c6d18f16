// Finds the lowest score that top-k or top-p keeps, without sorting.
//
// Both keep a token if what lies above it, as a count or as a mass, is under a limit. Each round divides the range of
// the candidates into eight bins, measures what lies above each, and goes on with the one bin in which the limit falls.
// Tensor ranks need only add up their measures.
#pragma once

#include <array>
#include <cmath>

#include "../rows.h"

namespace oslo::sampling {

// A bit for each lane in which a comparison holds.
template <class Comparison>
OSLO_FUNCTION uint32_t lanes_where(Comparison holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)holds);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)holds);
#else
  uint32_t lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= holds[lane] & (1 << lane);
  return lanes;
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each set of lanes, their numbers in a byte each.
constexpr auto kLaneLists = [] {
  std::array<uint64_t, 256> lists{};
  for (int lanes = 0; lanes < 256; ++lanes)
    for (int lane = kLanes - 1; lane >= 0; --lane)
      if (lanes >> lane & 1) lists[lanes] = lists[lanes] << 8 | lane;
  return lists;
}();
#endif

// Writes those lanes one after another, within the room of a whole vector. Returns their end.
OSLO_FUNCTION float* append(float* target, Vec v, uint32_t lanes) {
#if defined(__AVX512F__)
  store(target, kLanes, _mm512_maskz_compress_ps(lanes, v));
#elif defined(__AVX2__)
  store(target, kLanes, _mm256_permutevar8x32_ps(v, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLaneLists[lanes]))));
#else
  for (int lane = 0, place = 0; lane < kLanes; place += lanes >> lane & 1, ++lane) target[place] = v[lane];
#endif
  return target + __builtin_popcount(lanes);
}

// A token's probability over that of the likeliest.
struct Weight {
  float top, inverse_temperature;

  OSLO_INLINE Vec operator()(Vec scores) const { return exponential((scores - top) * inverse_temperature); }
  float operator()(float score) const { return (*this)(splat(score))[0]; }
};

class BoundarySearch {
 public:
  static constexpr int kBins = 8;

  struct Range {
    float low = kInfinity, high = -kInfinity;
  };
  using Measures = std::array<double, kBins>;  // of the candidates in each bin and the higher ones

  // Among the scores from `floor` up. They are padded with -inf to whole vectors. If most of them are candidates, the
  // first round may go without `narrow`, and divide a range that starts at the floor or above.
  void start(const float* scores, int64_t size, float floor) {
    candidates_ = scores;
    size_ = size;
    range_ = {floor, kInfinity};
    above_ = 0;
    survivors_ = scratch_.get(size + kLanes);
  }

  // Drops the candidates that are out of the range. Returns the range of those left on this rank.
  Range narrow() {
    const Range range = range_;
    const float* candidates = candidates_;
    Vec negated_lows = splat(-kInfinity), highs = splat(-kInfinity);
    float* end = survivors_;
    for (int64_t i = 0, size = size_; i < size; i += kLanes) {
      const Vec v = load(candidates + i, kLanes);
      end = append(end, v, lanes_where(v >= range.low) & lanes_where(v <= range.high));
    }
    for_vectors(end - survivors_, [&](int64_t i, int n) OSLO_INLINE {
      const Vec v = load(survivors_ + i, n);
      negated_lows = larger(first(n, -v, -kInfinity), negated_lows);
      highs = larger(first(n, v, -kInfinity), highs);
    });
    store(end, kLanes, splat(-kInfinity));
    candidates_ = survivors_;
    size_ = end - survivors_;
    return {-largest(negated_lows), largest(highs)};
  }

  // Takes the range over all ranks. Its two ends fall into different bins, so that each round drops something.
  void divide(Range range) {
    range_ = range;
    const float above_low = std::nextafter(range.low, range.high);
    floors_[0] = range.low;
    for (int bin = 1; bin < kBins; ++bin)
      floors_[bin] = std::max<float>(range.low + (double(range.high) - range.low) * bin / kBins, above_low);
  }

  // amount(scores) is what each token counts for.
  template <class Amount>
  Measures measure(Amount amount) const {
    constexpr int64_t kSpan = 2048;  // one fp32 total would lose a vocabulary's worth of tiny terms
    const std::array<float, kBins> floors = floors_;
    Measures measures{};
    for (int64_t start = 0; start < size_; start += kSpan) {
      Vec totals[kBins] = {};
      for (int64_t i = start, stop = std::min(start + kSpan, size_); i < stop; i += kLanes) {
        const Vec v = load(candidates_ + i, kLanes), amounts = amount(v);
        for (int bin = 0; bin < kBins; ++bin) totals[bin] = v >= floors[bin] ? totals[bin] + amounts : totals[bin];
      }
      for (int bin = 0; bin < kBins; ++bin) measures[bin] += sum(totals[bin]);
    }
    return measures;
  }

  // Takes the measures over all ranks.
  void choose_bin(const Measures& measures, double limit) {
    int bin = 0;
    while (bin + 1 < kBins && above_ + measures[bin + 1] >= limit) ++bin;
    range_.low = floors_[bin];
    if (bin + 1 == kBins || is_found()) return;
    range_.high = std::nextafter(floors_[bin + 1], -kInfinity);
    above_ += measures[bin + 1];
  }

  bool is_found() const { return range_.low >= range_.high; }
  float boundary() const { return range_.low; }
  double above() const { return above_; }

 private:
  Scratch scratch_;
  const float* candidates_;
  float* survivors_;
  int64_t size_;
  Range range_;
  std::array<float, kBins> floors_;
  double above_;  // of the tokens above the range
};

}  // namespace oslo::sampling
