#include "cached_attention.h"

#include <cmath>

#include "../matvec.h"
#include "dot.h"
#include "linear.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

constexpr int64_t kChunk = 128;  // keys. It is fixed, so that a result depends on neither the threads nor the batch
constexpr int64_t kTokensAhead = 48;
constexpr int kKeysAtOnce = kLanes == 16 ? 4 : 2, kHeadsAtOnce = 4;  // as many sums as there are registers for

OSLO_FUNCTION Vec masked(const View& mask, int64_t offset, int n, Vec scores) {
  if (mask.dtype != Dtype::kBool) return scores + load_parameter(mask, offset, n);
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes shown = read<Bytes>(static_cast<const uint8_t*>(mask.data) + offset, n);
  return __builtin_convertvector(shown, Bits) != 0 ? scores : splat(-kInfinity);
}

// The keys of one chunk, for the query heads that share one KV head.
struct Task {
  int64_t row, kv_head, first, last;
  int64_t index;  // among all threads' tasks
};

// Where a task's keys are, then its values, and then the next task's keys. The hardware cannot tell where the
// next page is, so whatever reads one of these asks memory for the one that comes kTokensAhead later.
template <class T>
struct Addresses {
  const T* keys[3 * kChunk];
  const T** values;

  Addresses(const CachedAttention& attention, const Task& task, const Task& next) {
    const int64_t count = round_up(task.last - task.first, kKeysAtOnce);
    values = keys + count;
    list(attention, attention.keys, task, count, keys);
    list(attention, attention.values, task, count, values);
    list(attention, attention.keys, next, kChunk, values + count);
    // Translating a page's address takes longer still than fetching from it, so that starts now.
    for (int64_t token = 0; token < count + kChunk; token += kPageTokens) __builtin_prefetch(values[token], 0, 2);
  }

  // Past the task's end it repeats the last, so that nothing unwritten is read.
  static void list(const CachedAttention& attention, const View& cache, const Task& task, int64_t count,
                   const T** out) {
    const Reach& reach = attention.reaches[task.row];
    const int64_t last = std::min(task.last, task.first + count), pitch = cache.stride[2];
    const T** const end = out + count;
    for (int64_t token = task.first; token < last;) {
      const int64_t stop = reach.table ? std::min(last, round_up(token + 1, kPageTokens)) : last;
      for (const T* row = reach.at<T>(cache, task.row, task.kv_head, token); token < stop; ++token, row += pitch)
        *out++ = row;
    }
    std::fill(out, end, out[-1]);
  }
};

// Sets some columns of `scores`, (heads, tokens), for kCount heads at a time and the rest in one go.
template <int kCount, class T>
OSLO_FUNCTION void score_keys(const T* const* keys, int64_t width, const Packed<T>* queries, int64_t pitch,
                              Rows scores) {
  using X = Packed<T>;
  constexpr int kStep = sizeof(Bits) / sizeof(X);
  for (; scores.count >= kCount; scores = scores.rows(kCount, scores.count - kCount), queries += kCount * pitch) {
    for (int64_t token = 0; token < scores.width; token += kKeysAtOnce) {
      Vec sums[kCount][kKeysAtOnce] = {};
      const auto add = [&](int64_t i, int n) OSLO_INLINE {
        Bits features[kKeysAtOnce];
#pragma GCC unroll 4
        for (int key = 0; key < kKeysAtOnce; ++key) {
          __builtin_prefetch(keys[token + key + kTokensAhead] + i);
          features[key] = load_words<T, X>(keys[token + key] + i, n);
        }
#pragma GCC unroll 4
        for (int head = 0; head < kCount; ++head) {
          const Bits query = load_words<X, X>(queries + head * pitch + i, n);
#pragma GCC unroll 4
          for (int key = 0; key < kKeysAtOnce; ++key)
            sums[head][key] = multiply_add<X>(query, features[key], sums[head][key]);
        }
      };
      int64_t i = 0;
      for (; i + kStep <= width; i += kStep) add(i, kStep);
      if (i < width) add(i, (width - i) % kStep);
#pragma GCC unroll 4
      for (int head = 0; head < kCount; ++head) store_sums(sums[head], scores[head] + token);
    }
  }
  if constexpr (kCount > 1) score_keys<kCount - 1, T>(keys, width, queries, pitch, scores);
}

// A word for each of `n` features: of one token or, where the CPU multiplies pairs of bf16, of two.
template <class T>
OSLO_FUNCTION Bits load_features(const T* const* tokens, int64_t column, int n) {
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) {
    const auto half = [=](int i) OSLO_INLINE {
      return _mm512_castsi256_si512(read<__m256i>(tokens[i] + column, 2 * n));
    };
    return (Bits)_mm512_permutex2var_epi16(half(0), (__m512i)(lane_index() | (lane_index() + 32) << 16), half(1));
  }
#endif
  return (Bits)load(tokens[0] + column, n);
}

// Sets kVectors vectors of each row of `out` to weights @ values, for kCount heads at a time and the rest in one go.
template <int kCount, int kVectors, class T>
OSLO_FUNCTION void mix_values(const T* const* values, int64_t count, const Word* weights, int64_t column, int n,
                              Rows out) {
  constexpr int64_t kPitch = kChunk / kPerWord<T>;
  for (; out.count >= kCount; out = out.rows(kCount, out.count - kCount), weights += kCount * kPitch) {
    Vec sums[kCount][kVectors] = {};
    for (int64_t word = 0; word < words_in<T>(count); ++word) {
      const T* const* tokens = values + word * kPerWord<T>;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
#pragma GCC unroll 2
        for (int token = 0; token < kPerWord<T>; ++token) {
          if (i * kLanes * sizeof(T) % 64 == 0)
            __builtin_prefetch(tokens[token + kTokensAhead] + column + i * kLanes);
        }
        const Bits features = load_features(tokens, column + i * kLanes, n);
#pragma GCC unroll 4
        for (int head = 0; head < kCount; ++head)
          sums[head][i] = multiply_add<T>(Bits{} + weights[head * kPitch + word], features, sums[head][i]);
      }
    }
#pragma GCC unroll 16
    for (int j = 0; j < kCount * kVectors; ++j)
      store(out[j / kVectors] + column + j % kVectors * kLanes, n, sums[j / kVectors][j % kVectors]);
  }
  if constexpr (kCount > 1) mix_values<kCount - 1, kVectors>(values, count, weights, column, n, out);
}

// Turns one head's products into exp(score - the largest), with zeros to the end of a vector.
// `totals` gets the largest, and the sum.
template <class X>
void weigh(const CachedAttention& attention, const Task& task, int64_t head, float* line, X* weights, float* totals) {
  const int64_t count = task.last - task.first;
  const int64_t mask_start = attention.mask.offset(task.row, head, 0) + task.first - attention.first_masked;
  const float scale = attention.scale, cap = attention.softcap;
  Vec tops = splat(kLowest), sums{};
  for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
    Vec v = capped(load(line + i, n) * scale, cap).value;
    v = first(n, attention.mask ? masked(attention.mask, mask_start + i, n, v) : v, -kInfinity);
    tops = larger(v, tops);
    store(line + i, kLanes, v);
  });
  const float top = largest(tops);
  for_vectors(count, [&](int64_t i, int) OSLO_INLINE {
    const Vec v = exponential(load(line + i, kLanes) - top);
    sums += v;
    store(weights + i, kLanes, v);
  });
  totals[0] = top;
  totals[1] = sum(sums);
}

// Each row of `out` gets one head's sum of weight * value, then its largest score, and then its sum of weights.
// `next` is the task that this thread takes after it.
template <class T>
void attend_chunk(Worker& worker, const CachedAttention& attention, const Task& task, const Task& next,
                  const float* row_queries, Rows out) {
  const int64_t key_width = attention.keys.cols, value_width = attention.values.cols;
  const int64_t group = out.count, first_head = task.kv_head * group, count = task.last - task.first;
  const size_t mark = worker.mark();
  const int64_t pitch = round_up(key_width, 2 * kFloatsInLine);
  Packed<T>*queries = worker.own<Packed<T>>(group * pitch), *weights = worker.own<Packed<T>>(group * kChunk);
  const Rows scores = worker.own_rows(group, kChunk);
  const Addresses<T> addresses(attention, task, next);
  for (int64_t member = 0; member < group; ++member)
    convert(row_queries + (first_head + member) * key_width, key_width, queries + member * pitch);

  // A page's worth of keys, and then some columns of the values, stay in the nearest cache while all heads use them.
  for (int64_t token = 0; token < count; token += kPageTokens) {
    const Rows columns = scores.columns(token, std::min<int64_t>(kPageTokens, count - token));
    score_keys<kHeadsAtOnce, T>(addresses.keys + token, key_width, queries, pitch, columns);
  }
  for (int64_t member = 0; member < group; ++member)
    weigh(attention, task, first_head + member, scores[member], weights + member * kChunk, out[member] + value_width);
  const Word* words = reinterpret_cast<const Word*>(weights);
  int64_t column = 0;
  for (; column + kTileCols <= value_width; column += kTileCols)
    mix_values<kHeadsAtOnce, kTileVectors>(addresses.values, count, words, column, kLanes, out);
  for (; column < value_width; column += kLanes) {
    const int n = std::min<int64_t>(kLanes, value_width - column);
    mix_values<kHeadsAtOnce, 1>(addresses.values, count, words, column, n, out);
  }
  worker.release(mark);
}

// This thread's tasks: neighbours in the order of the results, with an even share of the keys. Returns their count.
int64_t take_tasks(const Worker& worker, const CachedAttention& attention, int64_t rows, Task* tasks) {
  const int64_t kv_heads = attention.keys.size[1];
  int64_t all_keys = 0, count = 0;
  for (int64_t row = 0; row < rows; ++row)
    all_keys += (attention.reaches[row].end - attention.reaches[row].begin) * kv_heads;
  const auto [begin, end] = worker.part_of(all_keys);
  for (int64_t row = 0, index = 0, keys_before = 0; row < rows; ++row) {
    const Reach& reach = attention.reaches[row];
    for (int64_t first = reach.begin; first < reach.end; first += kChunk) {
      const int64_t last = std::min(reach.end, first + kChunk);
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head, ++index, keys_before += last - first) {
        const int64_t middle = keys_before + (last - first) / 2;
        if (begin <= middle && middle < end) tasks[count++] = {row, kv_head, first, last, index};
      }
    }
  }
  return count;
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

ChunkResults attend_chunks(Worker& worker, const CachedAttention& attention, Rows queries) {
  const int64_t rows = queries.count, kv_heads = attention.keys.size[1], group = attention.heads / kv_heads;
  int64_t* first_chunks = worker.own<int64_t>(rows + 1);
  first_chunks[0] = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const Reach& reach = attention.reaches[row];
    first_chunks[row + 1] = first_chunks[row] + ceil_div(reach.end - reach.begin, kChunk);
  }
  const int64_t lines = first_chunks[rows] * attention.heads, width = attention.values.cols + 2;
  const int64_t pitch = round_up(width, kFloatsInLine);
  const Rows results{worker.shared(lines * pitch), lines, width, pitch};

  Task* tasks = worker.own<Task>(first_chunks[rows] * kv_heads);
  const int64_t count = take_tasks(worker, attention, rows, tasks);
  for (int64_t i = 0; i < count; ++i) {
    const Task &task = tasks[i], &next = tasks[std::min(i + 1, count - 1)];
    const Rows out = results.rows(task.index * group, group);
    with_type(attention.keys,
              [&](auto type) { attend_chunk<decltype(type)>(worker, attention, task, next, queries[task.row], out); });
  }
  worker.wait();
  return {results, first_chunks};
}

void merge_row(const CachedAttention& attention, ChunkResults results, int64_t row, float* out) {
  const int64_t heads = attention.heads, width = attention.values.cols, first = results.first_chunks[row];
  const Rows& all = results.of_heads;
  for (int64_t head = 0; head < heads; ++head) {
    const Rows of_head{all[first * heads + head], results.first_chunks[row + 1] - first, all.width, heads * all.pitch};
    const float sink = attention.sinks ? load_parameter(attention.sinks, head, 1)[0] : -kInfinity;
    merge_chunks(of_head, width, sink, out + head * width);
  }
}

}  // namespace oslo::decode
