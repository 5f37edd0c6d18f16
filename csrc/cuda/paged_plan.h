// How paged attention divides a flat batch among blocks. It follows from shapes alone, so a graph can replay a launch.
//
// A row is one head of one token. A tile is some rows of one chunk that share a KV head, and so share each key that is
// loaded. A block takes one tile and one split: a part of the keys that the tile sees.
#pragma once

#include "../common/pages.h"
#include "launch.h"

namespace oslo {

constexpr int kTileRows = 16, kTileDepth = 16;  // of one product on tensor cores
constexpr int kPagedWarps = 4, kPagedThreads = kPagedWarps * kWarp;
constexpr int kMostSplits = 64;

// The keys that a block holds in a stage, given the columns of the values that each warp sums.
OSLO_FUNCTION constexpr int keys_in_stage(int warp_columns) { return warp_columns == 64 ? 64 : 32; }

struct PagedPlan {
  int group;         // query heads for each KV head
  int warp_columns;  // 64, 128 or 256. Wider values take several warps, which each compute the same scores
  int column_warps, tile_rows;
  int key_pitch, value_pitch;  // in shared memory. The queries have the keys'
  bool is_latent;              // the values are the keys' first features, and are not loaded again
  bool is_aligned;             // for copies of 16 bytes
  int stages;                  // with two, the next keys arrive while these are used
  int shared_bytes;
  int tiles_per_chunk;  // if each chunk is one token, and otherwise zero
  int tiles, splits;    // there are no splits if the heads are too wide for this GPU
  int fewest_keys;      // in a split

  PagedPlan(const View& q, const View& tables, const View& keys, const View& values, int window, int device) {
    const int64_t tokens = q.size[1], chunks = tables.rows;
    group = int(q.size[2] / keys.size[1]);
    warp_columns = values.cols <= 64 ? 64 : values.cols <= 128 ? 128 : 256;
    column_warps = int(ceil_div(values.cols, warp_columns));
    is_latent = values.data == keys.data && values.cols <= keys.cols &&
                std::equal(keys.stride, keys.stride + 3, values.stride);
    is_aligned = has_aligned_strides(q) && has_aligned_strides(keys) && has_aligned_strides(values);
    tiles = splits = 0;
    if (!group || !fit_memory(keys, (tokens - chunks + 1) * group, device)) return;
    tiles_per_chunk = tokens == chunks ? int(ceil_div(group, tile_rows)) : 0;
    tiles = int(tiles_per_chunk ? tiles_per_chunk * chunks : tokens * group / tile_rows + chunks);
    const int64_t capacity = tables.cols * kPageTokens;
    const int64_t most_keys = window ? std::min<int64_t>(capacity, window + int64_t(tile_rows)) : capacity;
    choose_splits(tiles * keys.size[1], most_keys, q.rows * (values.cols + 2), device);
  }

  OSLO_FUNCTION int stage_elements() const {
    return keys_in_stage(warp_columns) * (is_latent ? key_pitch : key_pitch + value_pitch);
  }

 private:
  // Gives up the second stage, and then rows, until a block fits. `most_rows` are those of the longest possible chunk.
  bool fit_memory(const View& keys, int64_t most_rows, int device) {
    const int element_bytes = keys.dtype == Dtype::kFloat32 ? 4 : 2, padding = 16 / element_bytes;
    key_pitch = int(ceil_div(keys.cols, kTileDepth)) * kTileDepth + padding;
    value_pitch = column_warps * warp_columns + padding;
    if (is_latent) key_pitch = value_pitch = std::max(key_pitch, value_pitch);
    const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    const int row_warps = int(std::min<int64_t>(kPagedWarps / column_warps, ceil_div(most_rows, kTileRows)));
    for (tile_rows = row_warps * kTileRows; tile_rows > 0; tile_rows -= kTileRows) {
      for (stages = 2; stages > 0; --stages) {
        shared_bytes = (tile_rows * key_pitch + stages * stage_elements()) * element_bytes;
        if (shared_bytes <= limit) return true;
      }
    }
    return false;
  }

  // Enough to fill the GPU, and enough that one long request among many short ones does not run on alone.
  void choose_splits(int64_t blocks, int64_t most_keys, int64_t floats_in_split, int device) {
    constexpr int64_t kBlocksInProcessor = 4, kLongSplit = 4096, kMostFloats = 8 << 20;
    const int64_t to_fill = ceil_div(kBlocksInProcessor * attribute(cudaDevAttrMultiProcessorCount, device), blocks);
    fewest_keys = to_fill > 2 ? 128 : 512;
    const int64_t wanted = std::max(to_fill, ceil_div(most_keys, kLongSplit));
    const int64_t most =
        std::min<int64_t>({ceil_div(most_keys, fewest_keys), kMostSplits, kMostFloats / floats_in_split});
    splits = int(std::max<int64_t>(1, std::min(wanted, most)));
  }
};

// How many splits `paged_attention` needs `partials` for. With one it needs none. Zero means that it cannot run.
inline int paged_attention_splits(View q, View tables, View keys, View values, int window, int device) {
  const bool is_empty = !q || !tables || !keys || !values;
  FlatBatch::expect(!is_empty && q.size[1] >= tables.rows && q.size[2] >= keys.size[1], "these queries");
  return PagedPlan(q, tables, keys, values, window, device).splits;
}

}  // namespace oslo
