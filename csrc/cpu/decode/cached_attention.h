// Attention for one query in each row, over keys and values that are read where a cache keeps them. Long rows are cut
// into chunks of keys whose results are then merged, as in Flash-Decoding, so that all threads have work however few
// the heads are. The decoding step and `paged_attention` both use it.
#pragma once

#include "../../common/pages.h"
#include "team.h"

namespace oslo::decode {

// The tokens of one row that its query may see, and where the cache keeps them.
struct Reach {
  int64_t begin, end;
  int64_t dropped;       // the tokens that the row has seen before the first in a cache that is not paged
  const int64_t* table;  // its pages, or null

  // A token's key or value.
  template <class T>
  T* at(const View& cache, int64_t row, int64_t head, int64_t token) const {
    if (table) return cache.at<T>(table[token / kPageTokens], head, token % kPageTokens);
    return cache.at<T>(row, head, token - dropped);
  }

  // Whether a table of so many entries has all these tokens, in a storage of so many pages.
  bool is_within(int64_t entries, int64_t pages) const {
    if (begin < 0 || begin >= end || (end - 1) / kPageTokens >= entries) return false;
    const auto is_page = [=](int64_t page) { return 0 <= page && page < pages; };
    return std::all_of(table + begin / kPageTokens, table + (end - 1) / kPageTokens + 1, is_page);
  }
};

struct CachedAttention {
  // (rows, kv_heads, capacity, width), or (pages, kv_heads, kPageTokens, width). They have one dtype. The values may
  // have another width than the keys, and may be a view of them.
  View keys, values;
  View mask;             // (rows or 1, heads or 1, 1, tokens), bool or added to the scores
  View sinks;            // (heads)
  int64_t first_masked;  // the token of the mask's first column
  int64_t heads;
  float scale, softcap;  // zero means no cap
  const Reach* reaches;  // by row
};

struct ChunkResults {
  Rows of_heads;                // for each head of each chunk, in shared memory
  const int64_t* first_chunks;  // by row, and then their count, in the thread's own memory
};

// All threads call it, and divide the chunks. Each row of `queries` begins with its heads, each as wide as a key.
ChunkResults attend_chunks(Worker& worker, const CachedAttention& attention, Rows queries);

// Merges one row's results on this thread. out: (heads, the values' width).
void merge_row(const CachedAttention& attention, ChunkResults results, int64_t row, float* out);

}  // namespace oslo::decode
