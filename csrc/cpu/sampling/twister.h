// torch's generator for CPUs, MT19937, a vector at a time, and the exponential noise that torch makes of its words.
//
// A value of noise takes two words. Passing over words costs little, so the noise is computed only where it matters.
#pragma once

#include <algorithm>
#include <cmath>

#include "../vec.h"

namespace oslo::sampling {

class Twister {
 public:
  static constexpr int64_t kStateBytes = 5056;  // of `torch.Generator.get_state()`

  explicit Twister(const uint8_t* state) {
    const auto& saved = *reinterpret_cast<const Saved*>(state);
    std::copy_n(saved.words, kWords, words_);
    next_ = kWords + 1 - saved.left;
  }

  // Leaves the rest of the state, such as the seed, as it is.
  void save(uint8_t* state) const {
    auto& saved = *reinterpret_cast<Saved*>(state);
    std::copy_n(words_, kWords, saved.words);
    saved.left = kWords + 1 - next_;
    saved.next = next_;
  }

  void skip(int64_t count) {
    for (next_ += count; next_ > kWords; next_ -= kWords) twist();
  }

  // The next words, not yet tempered.
  void take(uint32_t* target, int64_t count) {
    while (count > 0) {
      if (next_ == kWords) {
        twist();
        next_ = 0;
      }
      const int64_t length = std::min(count, kWords - next_);
      target = std::copy_n(words_ + next_, length, target);
      next_ += length;
      count -= length;
    }
  }

 private:
  static constexpr int64_t kWords = 624, kLag = 397;

  struct Saved {
    uint64_t seed;
    int32_t left, is_seeded;
    uint64_t next, words[kWords];
  };

  OSLO_INLINE Bits twisted(int64_t index, int64_t lagged) const {
    const auto at = [&](int64_t i) OSLO_INLINE { return read<Bits>(words_ + i, sizeof(Bits)); };
    const Bits mixed = (at(index) & 0x80000000) | (at(index + 1) & 0x7fffffff);
    const Bits plain = at(lagged) ^ (mixed >> 1);
    return (mixed & 1) != 0 ? plain ^ 0x9908b0df : plain;
  }

  void twist() {
    const auto put = [&](int64_t i, Bits v) OSLO_INLINE { write(words_ + i, sizeof(Bits), v); };
    const Bits head = twisted(0, kLag);
    put(0, head);
    put(kWords, head);
    int64_t i = kLanes;
    for (; i + kLag < kWords; i += kLanes) put(i, twisted(i, i + kLag));
    for (; i < kWords; i += kLanes) put(i, twisted(i, i + kLag - kWords));
  }

  alignas(64) uint32_t words_[kWords + kLanes];  // the first vector comes again at the end, for loads that wrap around
  int64_t next_;
};

// `Words` is uint32_t, or a vector of them.
template <class Words>
OSLO_FUNCTION Words tempered(Words y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

constexpr uint32_t kHighBits = (1 << 21) - 1;  // of the 53 in a uniform draw, those that its first word gives

inline float noise_of(const uint32_t* pair) {
  const uint64_t bits = uint64_t(tempered(pair[0]) & kHighBits) << 32 | tempered(pair[1]);
  return -std::log1p(-(bits * 0x1p-53));
}

struct EvenLanes {
  static constexpr uint32_t at(uint32_t lane) { return 2 * lane; }
};

// At most the noise of each of so many pairs as there are lanes, since -log(1 - u) >= u. It is close for small noise.
OSLO_FUNCTION Vec least_noise_of(const uint32_t* pairs) {
  using Integers = int32_t __attribute__((vector_size(sizeof(Bits))));
  const Bits firsts = shuffle<EvenLanes>(read<Bits>(pairs, sizeof(Bits)), read<Bits>(pairs + kLanes, sizeof(Bits)));
  return __builtin_convertvector((Integers)(tempered(firsts) & kHighBits), Vec) * 0x1p-21f;
}

}  // namespace oslo::sampling
