// Attention for a flat batch over a paged cache: FlashAttention-2's loop over keys, with Flash-Decoding's splits.
// One kernel stores the new keys, one attends, and one merges the splits. paged_plan.h says what each block takes.
#include <cuda_pipeline.h>

#include "warp_tile.h"
// After the device's `Real`.
#include "../common/formulas.h"

namespace oslo {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int kThreadsInRow = kPagedThreads / kPageTokens;  // so that a block copies a page at a time

OSLO_DEVICE int smaller(int a, int b) { return a < b ? a : b; }
OSLO_DEVICE int larger(int a, int b) { return a > b ? a : b; }

// The page of a position, or -1 if that leads outside the tables or the storage.
OSLO_DEVICE int64_t page_of(const FlatBatch& batch, int64_t chunk, int64_t position) {
  const int64_t entry = position / kPageTokens;
  if (chunk < 0 || chunk >= batch.chunk_count() || position < 0 || entry >= batch.tables.cols) return -1;
  const int64_t page = batch.tables.row<int64_t>(chunk)[entry];
  return 0 <= page && page < batch.page_count() ? page : -1;
}

template <class T>
OSLO_DEVICE void store_heads(const View& source, int64_t token, const View& storage, int64_t page, int place) {
  const int packs = int(ceil_div(source.cols, kPack)), count = source ? packs * int(storage.size[1]) : 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const Columns columns = columns_from(i % packs * kPack, source.cols);
    store(storage.at<T>(page, i / packs, place), columns, load(source.at<T>(0, token, i / packs), columns));
  }
}

// A block takes a token.
template <class T>
__global__ void __launch_bounds__(kPagedThreads) store_tokens(FlatBatch batch) {
  const int64_t token = blockIdx.x, position = batch.positions.row<int64_t>(0)[token];
  const int64_t page = page_of(batch, batch.chunks.row<int64_t>(0)[token], position);
  if (page < 0) return;
  store_heads<T>(batch.k, token, batch.keys, page, position % kPageTokens);
  store_heads<T>(batch.v, token, batch.values, page, position % kPageTokens);
}

// This block's rows and keys. Every thread finds the same.
struct Tile {
  int chunk, kv_head, split;
  int first_token, start;  // the chunk's first token in the batch, and its position
  int first_row, rows;     // within the chunk. A spare block has none
  int begin, end;          // the positions of the split's keys
  bool is_lost;            // a position or a page is outside the cache

  OSLO_DEVICE Tile(const FlatBatch& batch, const PagedPlan& plan) {
    kv_head = blockIdx.y % unsigned(batch.kv_heads());
    split = blockIdx.y / unsigned(batch.kv_heads());
    find_rows(batch, plan, gridDim.x - 1 - blockIdx.x);  // a prompt's last rows have the most keys, and so go first
    if (rows > 0) find_keys(batch, plan);
  }

  OSLO_DEVICE int token(const PagedPlan& plan, int row) const { return first_token + (first_row + row) / plan.group; }
  OSLO_DEVICE int head(const PagedPlan& plan, int row) const {
    return kv_head * plan.group + (first_row + row) % plan.group;
  }
  OSLO_DEVICE Span seen_by(const FlatBatch& batch, const PagedPlan& plan, int row) const {
    return seen_from(start + (first_row + row) / plan.group, batch.window);
  }

 private:
  // Chunk c has the tiles from c + (the rows before it) / tile_rows on, which leaves it at least as many as it needs.
  OSLO_DEVICE void find_rows(const FlatBatch& batch, const PagedPlan& plan, int index) {
    const int64_t* offsets = batch.offsets.row<int64_t>(0);
    const auto first_tile = [&](int of) {
      if (plan.tiles_per_chunk) return of * plan.tiles_per_chunk;
      return of + int(unsigned(offsets[of]) * plan.group / plan.tile_rows);
    };
    if (plan.tiles_per_chunk) {
      chunk = index / plan.tiles_per_chunk;
    } else {
      chunk = 0;
      for (int after = int(batch.chunk_count()); after - chunk > 1;) {
        const int middle = (chunk + after) / 2;
        (first_tile(middle) <= index ? chunk : after) = middle;
      }
    }
    const int64_t first = offsets[chunk], stop = offsets[chunk + 1];
    const bool is_in_batch = 0 <= first && first < stop && stop <= batch.tokens() && first_tile(chunk) <= index;
    first_token = int(first);
    first_row = is_in_batch ? (index - first_tile(chunk)) * plan.tile_rows : 0;
    rows = is_in_batch ? smaller(plan.tile_rows, int(stop - first) * plan.group - first_row) : 0;
  }

  OSLO_DEVICE void find_keys(const FlatBatch& batch, const PagedPlan& plan) {
    const int64_t position = batch.positions.row<int64_t>(0)[first_token];
    is_lost = position < 0 || position >= batch.tables.cols * kPageTokens;
    start = is_lost ? 0 : int(position);
    const int first = int(seen_by(batch, plan, 0).begin), last = int(seen_by(batch, plan, rows - 1).end);
    const int base = first / kPageTokens * kPageTokens, stage = keys_in_stage(plan.warp_columns);
    const int in_split = larger(plan.fewest_keys, ((last - base - 1) / (plan.splits * stage) + 1) * stage);
    begin = larger(first, base + split * in_split);
    end = smaller(last, base + (split + 1) * in_split);
  }
};

// With kThreadsInRow others, starts to copy a row to shared memory, with zeros to the end of a product's depth. A null
// source gives zeros too: a weight of zero would not hide a NaN.
template <class T>
OSLO_DEVICE void fetch_row(const T* source, int width, bool is_aligned, T* target) {
  constexpr int kStep = sizeof(uint4) / sizeof(T);
  const int padded = (width + kTileDepth - 1) / kTileDepth * kTileDepth;
#pragma unroll 1
  for (int at = threadIdx.x % kThreadsInRow * kStep; at < padded; at += kThreadsInRow * kStep) {
    if (!source || at >= width) {
      *reinterpret_cast<uint4*>(target + at) = uint4{};
    } else if (is_aligned) {
      __pipeline_memcpy_async(target + at, source + at, sizeof(uint4));
    } else {
#pragma unroll 1
      for (int i = at; i < at + kStep; ++i) target[i] = i < width ? source[i] : T(0.f);
    }
  }
}

// Some keys and their values in shared memory.
template <class T, int kKeys>
struct Stage {
  SharedRows<T> keys, values;

  OSLO_DEVICE Stage(const PagedPlan& plan, T* memory)
      : keys{memory, plan.key_pitch}, values{plan.is_latent ? memory : keys[kKeys], plan.value_pitch} {}

  // Starts to copy the positions from `first` on, which is the start of a page.
  OSLO_DEVICE void fetch(const FlatBatch& batch, const PagedPlan& plan, Tile& tile, int first) const {
    constexpr int kPages = kKeys / kPageTokens;
    int64_t pages[kPages];
    OSLO_UNROLLED(i, kPages) {
      pages[i] = first + i * kPageTokens < tile.end ? page_of(batch, tile.chunk, first + i * kPageTokens) : 0;
      tile.is_lost |= pages[i] < 0;
    }
    const int place = threadIdx.x / kThreadsInRow;
    OSLO_UNROLLED(i, kPages) {
      const int row = i * kPageTokens + place;
      const bool is_seen = pages[i] >= 0 && tile.begin <= first + row && first + row < tile.end;
      const auto fetch_from = [&](const View& storage, T* target) {
        const T* source = is_seen ? storage.at<T>(pages[i], tile.kv_head, place) : nullptr;
        fetch_row(source, int(storage.cols), plan.is_aligned, target);
      };
      fetch_from(batch.keys, keys[row]);
      if (!plan.is_latent) fetch_from(batch.values, values[row]);
    }
    __pipeline_commit();
  }
};

// The softmax so far, of a lane's two rows.
template <int kColumns>
struct Running {
  WarpTile<kColumns> sums;             // of weight * value
  float tops[2] = {kLowest, kLowest};  // the largest scores, from which the weights are measured
  float totals[2] = {};                // of this lane's weights
  int begins[2], ends[2];              // the positions that the rows see

  // Turns the products with the keys from position `first` on into weights.
  template <int kKeys>
  OSLO_DEVICE void weigh(const FlatBatch& batch, WarpTile<kKeys>& scores, int first) {
    OSLO_UNROLLED(half, 2) {
      scores.for_row(half, [&](int, float& score) { score *= batch.scale; });
      if (batch.cap != 0) scores.for_row(half, [&](int, float& score) { score = capped(score, batch.cap).value; });
      if (first < begins[half] || first + kKeys > ends[half]) {
        scores.for_row(half, [&](int key, float& score) {
          if (first + key < begins[half] || first + key >= ends[half]) score = -kInfinity;
        });
      }
      float top = tops[half];
      scores.for_row(half, [&](int, float& score) { top = fmaxf(top, score); });
      top = over_row(top, [](float a, float b) { return fmaxf(a, b); });
      const float kept = exponential(tops[half] - top);
      tops[half] = top;
      totals[half] *= kept;
      sums.for_row(half, [&](int, float& sum) { sum *= kept; });
      scores.for_row(half, [&](int, float& score) { totals[half] += score = exponential(score - top); });
    }
  }
};

// What a head's sum of weight * value is multiplied by.
OSLO_DEVICE float share_of(const FlatBatch& batch, int64_t head, float top, float total) {
  return 1 / (batch.sinks ? total + exponential(batch.sinks.row<float>(0)[head] - top) : total);
}

// `first_row` and `first_column` are the warp's. A split's row has its sums, its largest score and its sum of weights.
template <class T, int kColumns>
OSLO_DEVICE void write_rows(const FlatBatch& batch, const PagedPlan& plan, const Tile& tile, const View& partials,
                            int first_row, int first_column, Running<kColumns>& running) {
  const int width = int(batch.values.cols), columns = width - first_column;
  OSLO_UNROLLED(half, 2) {
    const float sum = over_row(running.totals[half], [](float a, float b) { return a + b; });
    const float total = tile.is_lost ? kNan : sum, top = running.tops[half];
    const int row = first_row + running.sums.row(half), token = tile.token(plan, row), head = tile.head(plan, row);
    if (row >= tile.rows) continue;
    if (plan.splits == 1) {
      T* out = batch.out.at<T>(0, token, head) + first_column;
      const float share = share_of(batch, head, top, total);
      running.sums.for_row(half, [&](int column, float& value) {
        if (column < columns) out[column] = T(value * share);
      });
      continue;
    }
    float* out = partials.at<float>(tile.split, token, head);
    if (first_column == 0 && lane() % kQuad == 0) {
      out[width] = top;
      out[width + 1] = total;
    }
    if (total == 0) continue;
    running.sums.for_row(half, [&](int column, float& value) {
      if (column < columns) out[first_column + column] = value;
    });
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kPagedThreads) attend_tiles(FlatBatch batch, PagedPlan plan, View partials) {
  constexpr int kKeys = keys_in_stage(kColumns);
  Tile tile(batch, plan);
  if (tile.rows <= 0) return;
  // In decoding one warp has all the rows. Blocks give those to different warps, which have different schedulers.
  const int warp = (threadIdx.x / kWarp + blockIdx.x + blockIdx.y) % kPagedWarps;
  const int first_row = warp / plan.column_warps * kTileRows, first_column = warp % plan.column_warps * kColumns;
  const bool has_rows = first_row < tile.rows;
  Running<kColumns> running;
  OSLO_UNROLLED(half, 2) {
    const Span seen = tile.seen_by(batch, plan, first_row + running.sums.row(half));
    running.begins[half] = int(seen.begin);
    running.ends[half] = smaller(int(seen.end), tile.end);
  }

  if (tile.begin < tile.end) {
    const SharedRows<T> queries{static_cast<T*>(ptx::shared_memory()), plan.key_pitch};
    const auto stage = [&](int turn) {
      return Stage<T, kKeys>(plan, queries[plan.tile_rows] + (turn & (plan.stages - 1)) * plan.stage_elements());
    };
    for (int row = threadIdx.x / kThreadsInRow; row < plan.tile_rows; row += kPageTokens) {
      const T* source = row < tile.rows ? batch.q.at<T>(0, tile.token(plan, row), tile.head(plan, row)) : nullptr;
      fetch_row(source, int(batch.q.cols), plan.is_aligned, queries[row]);
    }
    const int depth = int(ceil_div(batch.q.cols, kTileDepth)) * kTileDepth;
    int first = tile.begin / kPageTokens * kPageTokens;
    stage(0).fetch(batch, plan, tile, first);
    for (int turn = 0; first < tile.end; ++turn, first += kKeys) {
      const bool has_next = first + kKeys < tile.end;
      __pipeline_wait_prior(0);
      __syncthreads();  // this turn's keys have all arrived, and no warp still reads the last turn's
      if (has_next && plan.stages == 2) stage(turn + 1).fetch(batch, plan, tile, first + kKeys);
      if (has_rows) {
        WarpTile<kKeys> scores;
        scores.add_dot_products(queries.from(first_row), stage(turn).keys, depth);
        running.weigh(batch, scores, first);
        running.sums.add_product(scores, stage(turn).values.from(0, first_column));
      }
      if (has_next && plan.stages == 1) {
        __syncthreads();
        stage(0).fetch(batch, plan, tile, first + kKeys);
      }
    }
  }
  if (has_rows) write_rows<T>(batch, plan, tile, partials, first_row, first_column, running);
}

// A block takes one head of one token. A split with no weight has written no sums.
template <class T>
__global__ void __launch_bounds__(kPagedThreads) merge_splits(FlatBatch batch, View partials) {
  const int token = blockIdx.x, head = blockIdx.y, splits = int(partials.size[0]), width = int(batch.values.cols);
  const auto of_split = [&](int split) { return partials.at<float>(split, token, head); };
  __shared__ float factors[kMostSplits];
  const bool has_split = int(threadIdx.x) < splits;
  const float own_top = has_split ? of_split(threadIdx.x)[width] : kLowest;
  const float own_total = has_split ? of_split(threadIdx.x)[width + 1] : 0;
  const float top = reduce(own_top, [](float a, float b) { return fmaxf(a, b); });
  const float factor = own_total == 0 ? 0 : exponential(own_top - top);
  const float share = share_of(batch, head, top, block_sum(factor * own_total));
  if (has_split) factors[threadIdx.x] = factor;
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; ++split)
      sum += factors[split] * (factors[split] == 0 ? 0 : of_split(split)[column]);
    batch.out.at<T>(0, token, head)[column] = T(sum * share);
  }
}

}  // namespace

void paged_attention(View q, View k, View v, View offsets, View chunks, View positions, View tables, View sinks,
                     View keys, View values, View out, View partials, float scale, float cap, int window) {
  const FlatBatch batch{q, k, v, offsets, chunks, positions, tables, sinks, keys, values, out, scale, cap, window};
  batch.check_shapes();
  const PagedPlan plan(q, tables, keys, values, window, target.device);
  const int64_t shape[] = {plan.splits, batch.tokens(), batch.heads(), values.cols + 2};
  const bool has_room = partials && partials.dtype == Dtype::kFloat32 && std::equal(shape, shape + 4, partials.size);
  FlatBatch::expect(plan.splits == 1 || has_room, "these partial sums");
  constexpr int64_t kMostCounted = 1 << 30;  // the kernels count rows and positions in int
  FlatBatch::expect(q.rows < kMostCounted && tables.cols * kPageTokens < kMostCounted, "these sizes");

  const unsigned tokens = unsigned(batch.tokens());
  const Grid tiles{dim3(plan.tiles, unsigned(batch.kv_heads()) * plan.splits), kPagedThreads, plan.shared_bytes};
  with_type(q, [&](auto type) {
    using T = decltype(type);
    if (k || v) launch(store_tokens<T>, {dim3(tokens), kPagedThreads}, batch);
    if (plan.warp_columns == 64) launch(attend_tiles<T, 64>, tiles, batch, plan, partials);
    if (plan.warp_columns == 128) launch(attend_tiles<T, 128>, tiles, batch, plan, partials);
    if (plan.warp_columns == 256) launch(attend_tiles<T, 256>, tiles, batch, plan, partials);
    if (plan.splits > 1)
      launch(merge_splits<T>, {dim3(tokens, unsigned(batch.heads())), kPagedThreads}, batch, partials);
  });
}

}  // namespace oslo
