#include "cached_attention.h"

#include <cmath>

#include "linear.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

constexpr int64_t kChunk = 128;  // keys. It is fixed, so that a result depends on neither the threads nor the batch
constexpr int64_t kTokensAhead = 32;

int64_t chunks_of(const Reach& reach) { return ceil_div(reach.end - reach.begin, kChunk); }

int64_t chunks_before(const CachedAttention& attention, int64_t row) {
  int64_t chunks = 0;
  for (int64_t earlier = 0; earlier < row; ++earlier) chunks += chunks_of(attention.reaches[earlier]);
  return chunks;
}

OSLO_FUNCTION Vec masked(const View& mask, int64_t offset, int n, Vec scores) {
  if (mask.dtype != Dtype::kBool) return scores + load_parameter(mask, offset, n);
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes shown = read<Bytes>(static_cast<const uint8_t*>(mask.data) + offset, n);
  return __builtin_convertvector(shown, Bits) != 0 ? scores : splat(-kInfinity);
}

// out += weights @ values, for kCount heads at a time and the rest in one go. weights: (heads, tokens).
// It asks memory for the values that lie so many tokens ahead.
template <int kCount, class T>
void add_values(const View& values, int64_t tokens_ahead, Rows weights, Rows out) {
  constexpr int kVectors = kLanes == 16 ? 4 : 2;
  for (; out.count >= kCount; out = out.rows(kCount, out.count - kCount), weights.data += kCount * weights.pitch) {
    const auto add_columns = [&](auto vectors, int64_t column, int n) OSLO_INLINE {
      constexpr int kWide = vectors();
      Vec sums[kCount][kWide] = {};
      for (int64_t token = 0; token < values.rows; ++token) {
        const T* features = static_cast<const T*>(values.data) + token * values.pitch + column;
#pragma GCC unroll 4
        for (int i = 0; i < kWide; ++i) {
          if (i * kLanes * sizeof(T) % 64 == 0)
            __builtin_prefetch(features + tokens_ahead * values.pitch + i * kLanes, 0, 2);
          const Vec value = load(features + i * kLanes, n);
#pragma GCC unroll 4
          for (int head = 0; head < kCount; ++head) sums[head][i] += value * weights[head][token];
        }
      }
#pragma GCC unroll 16
      for (int j = 0; j < kCount * kWide; ++j)
        add_to(out[j / kWide], column + j % kWide * kLanes, n, sums[j / kWide][j % kWide]);
    };
    int64_t column = 0;
    for (; column + kVectors * kLanes <= values.cols; column += kVectors * kLanes)
      add_columns(std::integral_constant<int, kVectors>{}, column, kLanes);
    for (; column < values.cols; column += kLanes)
      add_columns(std::integral_constant<int, 1>{}, column, std::min<int64_t>(kLanes, values.cols - column));
  }
  if constexpr (kCount > 1) add_values<kCount - 1, T>(values, tokens_ahead, weights, out);
}

// The keys of one chunk, for the query heads that share one KV head.
struct Task {
  int64_t row, kv_head, first, last;
  Reach reach;
  int64_t index;  // among all threads' tasks
};

// A task's keys, or its values. Tokens are counted from the chunk's first.
template <class T>
struct CachedChunk {
  const Task& task;
  const View& cache;

  int64_t count() const { return task.last - task.first; }
  T* at(int64_t token) const { return cache.at<T>(task.row, task.kv_head, task.reach.place(task.first + token)); }

  OSLO_INLINE void prefetch(int64_t begin, int64_t end) const {
    for (int64_t token = std::max<int64_t>(begin, 0); token < std::min(end, count()); ++token) {
      const T* features = at(token);
      for (int64_t i = 0; i < cache.cols; i += 64 / sizeof(T)) __builtin_prefetch(features + i, 0, 2);
    }
  }

  // Calls body(its first token, its rows of the cache) for each run of tokens that lie one after another. The kernels
  // cannot tell where a paged cache has the next run, so it is asked for meanwhile, and at last the start of `next`.
  template <class Body>
  void for_runs(const CachedChunk& next, Body body) const {
    const auto run = [&](int64_t begin, int64_t end) {
      body(begin, View{at(begin), cache.dtype, {}, {}, end - begin, cache.cols, cache.stride[2]});
    };
    if (!task.reach.slots) return run(0, count());
    const int64_t* slots = task.reach.slots + task.first;
    for (int64_t begin = 0, end; begin < count(); begin = end) {
      const int64_t limit = std::min(count(), begin + kTokensAhead);
      for (end = begin + 1; end < limit && slots[end] == slots[end - 1] + 1;) ++end;
      prefetch(begin + kTokensAhead, end + kTokensAhead);
      next.prefetch(begin + kTokensAhead - count(), end + kTokensAhead - count());
      run(begin, end);
    }
  }
};

// Each row of `out` gets one head's sum of weight * value, then its largest score, and then its sum of weights.
// `next` is the task that this thread takes after it.
template <class T>
void attend_chunk(Worker& worker, const CachedAttention& attention, const Task& task, const Task& next, Rows queries,
                  Rows out) {
  const int64_t head_dim = queries.width, group = out.count, count = task.last - task.first;
  const size_t mark = worker.mark();
  const Rows scores = worker.own_rows(group, count);
  const CachedChunk<T> keys{task, attention.keys}, values{task, attention.values};
  if (!task.reach.slots) keys.prefetch(0, kTokensAhead);
  keys.for_runs(values, [&](int64_t start, const View& run) {
    multiply_floats(run, queries, 0, run.rows, scores.columns(start, run.rows));
  });
  if (!task.reach.slots) values.prefetch(0, kTokensAhead);
  for (int64_t member = 0; member < group; ++member) {
    float* line = scores[member];
    std::fill_n(out[member], head_dim, 0.f);
    const int64_t mask_start =
        attention.mask.offset(task.row, task.kv_head * group + member, 0) + task.first - attention.first_masked;
    Vec tops = splat(kLowest), totals{};
    for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
      Vec v = capped(load(line + i, n) * attention.scale, attention.softcap).value;
      v = first(n, attention.mask ? masked(attention.mask, mask_start + i, n, v) : v, -kInfinity);
      tops = larger(v, tops);
      store(line + i, kLanes, v);
    });
    const float top = largest(tops);
    for_vectors(count, [&](int64_t i, int) OSLO_INLINE {
      const Vec weights = exponential(load(line + i, kLanes) - top);
      totals += weights;
      store(line + i, kLanes, weights);
    });
    out[member][head_dim] = top;
    out[member][head_dim + 1] = sum(totals);
  }
  values.for_runs({next, attention.keys}, [&](int64_t start, const View& run) {
    add_values<4, T>(run, task.reach.slots ? 0 : kTokensAhead, scores.columns(start, run.rows), out);
  });
  worker.release(mark);
}

// chunks: one head's results from `attend_chunk`. `sink` is a score with no value.
void merge_chunks(Rows chunks, int64_t head_dim, float sink, float* out) {
  float top = sink;
  for (int64_t chunk = 0; chunk < chunks.count; ++chunk) top = std::max(top, chunks[chunk][head_dim]);
  const auto share_of = [&](float score) { return exponential(splat(score - top))[0]; };
  float total = share_of(sink);
  for (int64_t chunk = 0; chunk < chunks.count; ++chunk)
    total += share_of(chunks[chunk][head_dim]) * chunks[chunk][head_dim + 1];
  std::fill_n(out, head_dim, 0.f);
  for (int64_t chunk = 0; total != 0 && chunk < chunks.count; ++chunk) {
    const float share = share_of(chunks[chunk][head_dim]) / total;
    for_vectors(head_dim, [&](int64_t i, int n) OSLO_INLINE { add_to(out, i, n, load(chunks[chunk] + i, n) * share); });
  }
}

}  // namespace

Rows attend_chunks(Worker& worker, const CachedAttention& attention, Rows queries) {
  const int64_t kv_heads = attention.keys.size[1], head_dim = attention.keys.cols, group = attention.heads / kv_heads;
  const int64_t count = chunks_before(attention, queries.count) * attention.heads;
  const int64_t pitch = round_up(head_dim + 2, kFloatsInLine);
  const Rows results{worker.shared(count * pitch), count, head_dim + 2, pitch};

  Task* tasks = worker.own<Task>(ceil_div(count / group, worker.threads()) + 1);
  Task* end = tasks;
  for (int64_t row = 0, index = 0; row < queries.count; ++row) {
    const Reach& reach = attention.reaches[row];
    for (int64_t first = reach.begin; first < reach.end; first += kChunk) {
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head, ++index) {
        if (index % worker.threads() == worker.index())
          *end++ = {row, kv_head, first, std::min(reach.end, first + kChunk), reach, index};
      }
    }
  }
  *end = {};  // it has no tokens, for the last task to look ahead to

  for (const Task* task = tasks; task != end; ++task) {
    const Rows of_group{queries[task->row] + task->kv_head * group * head_dim, group, head_dim, head_dim};
    const Rows out = results.rows(task->index * group, group);
    with_type(attention.keys,
              [&](auto type) { attend_chunk<decltype(type)>(worker, attention, task[0], task[1], of_group, out); });
  }
  worker.wait();
  return results;
}

void merge_row(const CachedAttention& attention, Rows results, int64_t row, float* out) {
  const int64_t heads = attention.heads, head_dim = attention.keys.cols;
  const int64_t first = chunks_before(attention, row) * heads, chunks = chunks_of(attention.reaches[row]);
  for (int64_t head = 0; head < heads; ++head) {
    const Rows of_head{results[first + head], chunks, results.width, heads * results.pitch};
    const float sink = attention.sinks ? load_parameter(attention.sinks, head, 1)[0] : -kInfinity;
    merge_chunks(of_head, head_dim, sink, out + head * head_dim);
  }
}

}  // namespace oslo::decode
