// Dropout's generator. A mask is a function of (seed, row, column), so backward draws it again instead of storing it,
// and it is the same on every device, for any number of threads.
#pragma once

#include "view.h"

namespace oslo {

struct Dropout {
  Dropout(double p, const View& host_seed)
      : seed(host_seed ? *host_seed.row<uint64_t>(0) : 0),
        threshold(p < 1 ? uint32_t(p * 0x1p32) : 0),
        scale(p < 1 ? float(1 / (1 - p)) : 0) {}

  uint64_t seed;
  uint32_t threshold;  // an element whose draw is lower is dropped
  float scale;         // of the others
};

class RowDraws {
 public:
  // The row's key is output number `row` of SplitMix64.
  OSLO_DEVICE RowDraws(uint64_t seed, int64_t row) {
    uint64_t key = seed + uint64_t(row + 1) * 0x9e3779b97f4a7c15;
    key = (key ^ (key >> 30)) * 0xbf58476d1ce4e5b9;
    key = (key ^ (key >> 27)) * 0x94d049bb133111eb;
    key ^= key >> 31;
    low_ = uint32_t(key);
    high_ = uint32_t(key >> 32);
  }

  // `Words` is uint32_t, or a vector of them.
  template <class Words>
  OSLO_DEVICE Words at(Words columns) const {
    return scramble(scramble(columns + low_) ^ high_);
  }

 private:
  // A bijection in which each input bit flips about half of the output bits; the constants are MurmurHash3's.
  template <class Words>
  OSLO_DEVICE static Words scramble(Words v) {
    v = (v ^ (v >> 16)) * 0x85ebca6b;
    v = (v ^ (v >> 13)) * 0xc2b2ae35;
    return v ^ (v >> 16);
  }

  uint32_t low_, high_;
};

}  // namespace oslo
