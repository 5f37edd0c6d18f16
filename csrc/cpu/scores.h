// One query's scores, on their way to probabilities. Attention and the softmax kernel share it.
#pragma once

#include "../common/masking.h"
#include "rows.h"

namespace oslo {

// Keeps the lanes of keys `key`, `key + 1`... that lie in the span.
OSLO_FUNCTION Vec within(Span span, int64_t key, Vec v, float fill) {
  if (key >= span.begin && key + kLanes <= span.end) return v;
  return lane_index() + uint32_t(key - span.begin) < uint32_t(span.end - span.begin) ? v : splat(fill);
}

// A logit that takes part in a query's softmax and has no key.
struct Sink {
  float logit, probability = 0;
};

class QueryMask {
 public:
  QueryMask(const View& mask, const Band& band, int64_t batch, int64_t head, int64_t query)
      : band_(band.of(query)), keys_(band.keys), outside_(outside_band(mask)), dtype_(mask.dtype) {
    const int bytes = dtype_ == Dtype::kBool ? 1 : dtype_ == Dtype::kFloat32 ? 4 : 2;
    row_ = mask ? static_cast<const char*>(mask.data) + bytes * mask.offset(batch, head, query) : nullptr;
  }

  Span band() const { return band_; }

  // Outside these keys, the probabilities are zero.
  Span reach() const {
    if (!row_) return band_;
    const auto shows_any = [&](int64_t key, int n) OSLO_INLINE {
      return largest(first(n, addend(key, n), -kInfinity)) > -1e30f;
    };
    Span span = band_;
    while (span.begin < span.end && !shows_any(span.begin, std::min<int64_t>(kLanes, span.end - span.begin)))
      span.begin += kLanes;
    if (span.begin >= span.end) return {0, dtype_ == Dtype::kBool ? 0 : keys_};
    while (span.end - span.begin > kLanes && !shows_any(span.end - kLanes, kLanes)) span.end -= kLanes;
    return span;
  }

  // Writes exp(masked score - the largest) for the span's keys, then zeros to the end of a vector, and returns what
  // they must be multiplied by to sum to one. Both pointers are at the span's first key, and may be the same.
  // `next` is scores to bring from memory in the meantime. A `sink` counts in that sum, and gets its probability.
  template <class T>
  float exponentiate(const T* scores, float scale, Span span, float* weights, const T* next = nullptr,
                     Sink* sink = nullptr) const {
    const QueryMask self = *this;  // a copy that the stores cannot alias
    const int64_t count = span.end - span.begin;
    const bool is_banded = band_.begin > span.begin || band_.end < span.end;
    Vec tops = splat(sink ? std::max(sink->logit, kLowest) : kLowest), totals{};
    // A loop for each kind of mask, so that none tests for it.
    const auto apply_mask = [&](auto addend) OSLO_INLINE {
      for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
        Vec v = load(scores + i, n) * scale;
        if (is_banded) v = within(self.band_, span.begin + i, v, self.outside_);
        v = first(n, v + addend(span.begin + i, n), -kInfinity);
        tops = larger(v, tops);
        store(weights + i, kLanes, v);
      });
    };
    if (!row_) {
      apply_mask([](int64_t, int) OSLO_INLINE { return Vec{}; });
    } else if (dtype_ == Dtype::kFloat32) {
      const float* added = reinterpret_cast<const float*>(row_);
      apply_mask([=](int64_t key, int n) OSLO_INLINE { return fetch(added + key, n); });
    } else {
      apply_mask([&](int64_t key, int n) OSLO_INLINE { return self.addend(key, n); });
    }
    const float top = largest(tops);
    const auto weight = [=](int64_t i, int) OSLO_INLINE { return exponential(load(weights + i, kLanes) - top); };
    map_vectors(count, weight, [&](int64_t i, int, Vec v) OSLO_INLINE {
      if (next) __builtin_prefetch(next + i);
      totals += v;
      store(weights + i, kLanes, v);
    });
    const float in_sink = sink ? exponential(splat(sink->logit - top))[0] : 0, total = sum(totals) + in_sink;
    const float share = total == 0 ? 0 : 1 / total;
    if (sink) sink->probability = in_sink * share;
    return share;
  }

 private:
  OSLO_INLINE Vec addend(int64_t key, int n) const {
    if (dtype_ == Dtype::kFloat32) return load(reinterpret_cast<const float*>(row_) + key, n);
    if (dtype_ == Dtype::kBFloat16) return load(reinterpret_cast<const BFloat16*>(row_) + key, n);
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
#ifdef __AVX512F__
    const Bits shown = (Bits)_mm512_cvtepu8_epi32((__m128i)read<Bytes>(row_ + key, n));
#else
    const Bits shown = __builtin_convertvector(read<Bytes>(row_ + key, n), Bits);
#endif
    return shown != 0 ? Vec{} : splat(-kInfinity);
  }

  Span band_;
  int64_t keys_;
  float outside_;
  Dtype dtype_;
  const char* row_;
};

}  // namespace oslo
