// Attention for one query in each row, over keys and values that are read where a cache keeps them. Long rows are cut
// into chunks of keys whose results are then merged, as in Flash-Decoding, so that all threads have work however few
// the heads are. The decoding step and `paged_attention` both use it.
#pragma once

#include "team.h"

namespace oslo::decode {

// The tokens of one row that its query may see, and where the cache keeps them.
struct Reach {
  int64_t begin, end;
  int64_t dropped;       // the tokens that the row has seen before the first in the cache
  const int64_t* slots;  // of each token in a paged cache, or null

  int64_t place(int64_t token) const { return slots ? slots[token] : token - dropped; }
};

// The first of a row's tokens from `begin` on that is not padding, which has slot 0 and is on the left.
inline int64_t first_token(const int64_t* slots, int64_t begin, int64_t end) {
  return std::partition_point(slots + begin, slots + end, [](int64_t slot) { return slot == 0; }) - slots;
}

struct CachedAttention {
  View keys, values;  // (rows, kv_heads, capacity, head_dim). A paged cache has one row, whose tokens are the slots
  View mask;          // (rows or 1, heads or 1, 1, tokens), bool or added to the scores
  View sinks;         // (heads)
  int64_t first_masked;  // the token of the mask's first column
  int64_t heads;
  float scale, softcap;  // zero means no cap
  const Reach* reaches;  // by row
};

// All threads call it, and divide the chunks. Each row of `queries` begins with its heads. Returns the chunks' results,
// in shared memory, which each thread can then read.
Rows attend_chunks(Worker& worker, const CachedAttention& attention, Rows queries);

// Merges one row's results on this thread. out: (heads, head_dim).
void merge_row(const CachedAttention& attention, Rows results, int64_t row, float* out);

}  // namespace oslo::decode
