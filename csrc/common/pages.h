// A paged cache, as oslo/kernels/paged_attention.py defines it.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "masking.h"

namespace oslo {

constexpr int kPageTokens = 16;

// The positions that a query at `position` sees. A window of zero is none.
OSLO_FUNCTION Span seen_from(int64_t position, int64_t window) {
  return {window && position >= window ? position + 1 - window : 0, position + 1};
}

// The arguments of `paged_attention`.
struct FlatBatch {
  View q, k, v, offsets, chunks, positions, tables, sinks, keys, values, out;
  float scale, cap;
  int window;

  OSLO_FUNCTION int64_t tokens() const { return q.size[1]; }
  OSLO_FUNCTION int64_t heads() const { return q.size[2]; }
  OSLO_FUNCTION int64_t kv_heads() const { return keys.size[1]; }
  OSLO_FUNCTION int64_t chunk_count() const { return tables.rows; }
  OSLO_FUNCTION int64_t page_count() const { return keys.size[0]; }

  void check_shapes() const {
    const auto has = [](const View& view, Dtype dtype, std::initializer_list<int64_t> shape) {
      const bool has_plain_rows = view.cols == 1 || view.stride[3] == 1;
      return view && view.dtype == dtype && has_plain_rows && std::equal(shape.begin(), shape.end(), view.size);
    };
    const auto has_heads = [&](const View& view, int64_t count, const View& storage) {
      return has(view, q.dtype, {1, tokens(), count, storage.cols});
    };
    for (const View* storage : {&keys, &values})
      expect(has(*storage, q.dtype, {page_count(), kv_heads(), kPageTokens, storage->cols}), "these pages");
    const bool has_groups = heads() % kv_heads() == 0;
    expect(has_groups && has_heads(q, heads(), keys) && has_heads(out, heads(), values), "these queries");
    expect((!k || has_heads(k, kv_heads(), keys)) && (!v || has_heads(v, kv_heads(), values)), "these keys and values");
    expect(has(tables, Dtype::kInt64, {1, 1, chunk_count(), tables.cols}) && window >= 0, "these tables");
    expect(has(offsets, Dtype::kInt64, {1, 1, 1, chunk_count() + 1}), "these offsets");
    for (const View* view : {&chunks, &positions})
      expect(has(*view, Dtype::kInt64, {1, 1, 1, tokens()}), "these chunks and positions");
    expect(!sinks || has(sinks, Dtype::kFloat32, {1, 1, 1, heads()}), "these sinks");
  }

  static void expect(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(std::string("Paged attention cannot take ") + what + " with this batch.");
  }
};

// Stores `k` and `v`, if given, and attends each token of a flat batch to its own request. Throws if the shapes differ.
// q, k, v and out: (tokens, their heads, their width). `offsets`, `chunks` and `positions` are `FlatTokens`, and the
// next three `Pages`. `sinks` is fp32, (heads). No entry of a table leads outside the storage: the CPU throws, and
// CUDA, which cannot without a wait, stores nothing there and gives NaNs for the tiles that would read it.
// `partials` is for CUDA alone: fp32, (splits, tokens, heads, the values' width + 2).
void paged_attention(View q, View k, View v, View offsets, View chunks, View positions, View tables, View sinks,
                     View keys, View values, View out, View partials, float scale, float cap, int window);

}  // namespace oslo
