// Which keys a query may attend to. Two things decide, as they do in transformers:
//
// - The band. If attention is causal, the last query sees the last key and those before it, `window` keys in all.
// - The mask, (batch, heads, queries, keys): bool, where false hides a key, or floating, and then added to the scores.
//
// A row that a bool mask hides completely gives zeros, as in PyTorch's attention. One that a floating mask hides gives
// what eager attention does: the mask's huge value absorbs the scores, so the keys share the weight evenly.
#pragma once

#include "view.h"

namespace oslo {

struct Span {
  int64_t begin, end;
};

struct Band {
  bool is_causal;
  int64_t window, queries, keys;

  OSLO_FUNCTION Span of(int64_t query) const {
    if (!is_causal) return {0, keys};
    const int64_t end = query + 1 + keys - queries;
    return {window && end > window ? end - window : 0, end > 0 ? end : 0};
  }
};

// The score of a key outside the band, before the mask is added.
OSLO_FUNCTION float outside_band(const View& mask) { return mask && mask.dtype != Dtype::kBool ? kLowest : -kInfinity; }

}  // namespace oslo
