// The order in which `torch.sort` leaves equal scores on a CPU, found without sorting.
//
// It is that of an introsort which takes the median of three for a pivot, partitions as Hoare does, and ends with a
// stable pass over parts of up to 16. Only the parts that can hold the one score in question need partitioning, which
// is linear work. oslo/kernels/sampling.py checks this against torch before it relies on it.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace oslo::sampling {

struct ScoredToken {
  float score;
  int32_t token;
};

// Returns where the higher part starts.
inline ScoredToken* partition(ScoredToken* begin, ScoredToken* end) {
  ScoredToken *a = begin + 1, *b = begin + (end - begin) / 2, *c = end - 1, *median;
  if (a->score < b->score) median = b->score < c->score ? b : a->score < c->score ? c : a;
  else median = a->score < c->score ? a : b->score < c->score ? c : b;
  std::swap(*begin, *median);
  const float pivot = begin->score;
  for (ScoredToken *low = begin + 1, *high = end - 1;; ++low, --high) {
    while (low->score < pivot) ++low;
    while (pivot < high->score) --high;
    if (low >= high) return low;
    std::swap(*low, *high);
  }
}

// False if the sort would have gone over to a heap.
inline bool partition_around(float score, ScoredToken* begin, ScoredToken* end, int depth_left) {
  if (end - begin <= 16) return true;
  if (depth_left == 0) return false;
  ScoredToken* middle = partition(begin, end);
  // The pivot is still first: no scan comes back that far to swap.
  const float pivot = begin->score;
  return (score > pivot || partition_around(score, begin, middle, depth_left - 1)) &&
         (score < pivot || partition_around(score, middle, end, depth_left - 1));
}

// The tokens that have this score, in sorted order. None if that is not known. No score may be NaN.
inline std::vector<int32_t> ties_in_order(std::vector<ScoredToken> all, float score) {
  const int depth = 2 * (63 - __builtin_clzll(all.size()));
  std::vector<int32_t> ties;
  if (!partition_around(score, all.data(), all.data() + all.size(), depth)) return ties;
  for (const ScoredToken& one : all)
    if (one.score == score) ties.push_back(one.token);
  return ties;
}

}  // namespace oslo::sampling
