// Attention for one new token in each row. Long rows are cut into chunks of keys whose results are then merged, as in
// Flash-Decoding, so that all threads have work however few the heads are.
#include <cmath>

#include "../matvec.h"
#include "step.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

constexpr int64_t kChunk = 128;  // keys. It is fixed, so that a result depends on neither the threads nor the batch
constexpr int64_t kTokensAhead = 32;

// The tokens of one row that the new one may see, and where the cache keeps them.
struct Reach {
  int64_t begin, end, dropped;
  const int64_t* slots;

  Reach(const Attention& attention, const Context& context, const Call& call, int64_t row)
      : begin(first_visible(attention, context, call.seen)),
        end(call.seen),
        dropped(context.dropped),
        slots(call.slots.row<int64_t>(row)) {
    if (slots) begin = std::partition_point(slots + begin, slots + end, [](int64_t slot) { return slot == 0; }) - slots;
  }

  int64_t chunks() const { return ceil_div(end - begin, kChunk); }
  int64_t place(int64_t token) const { return slots ? slots[token] : token - dropped; }

  // Calls body(token, its place, count) for each run of tokens that lie one after another.
  template <class Body>
  void for_runs(int64_t first, int64_t last, Body body) const {
    for (int64_t next; first < last; first = next) {
      next = slots ? first + 1 : last;
      while (next < last && slots[next] == slots[next - 1] + 1) ++next;
      body(first, place(first), next - first);
    }
  }
};

void rotate(const Rotary& rotary, int64_t pairs, const float* cos, const float* sin, float* head) {
  const int64_t step = rotary.is_interleaved ? 2 : 1, partner = rotary.is_interleaved ? 1 : pairs;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float a = head[pair * step], b = head[pair * step + partner];
    head[pair * step] = a * cos[pair] - b * sin[pair];
    head[pair * step + partner] = b * cos[pair] + a * sin[pair];
  }
}

void read_angles(const Rotary& rotary, const View& table, int64_t row, int64_t step, float sign, float* out) {
  const int64_t start = table.offset(0, row, step);
  for (int64_t pair = 0; pair < rotary.pairs(table); ++pair)
    out[pair] = sign * load_parameter(table, start + pair * rotary.angle_step, 1)[0];
}

// Puts one row's heads in order, and applies the clip, the norms and RoPE. heads: queries, keys and then values.
void prepare_heads(Worker& worker, const Attention& attention, const Context& context, const Call& call, int64_t row,
                   const float* projected, float* heads) {
  const int64_t head_dim = attention.head_dim, query_width = attention.heads * head_dim;
  for (size_t head = 0; head < attention.places.size(); ++head)
    std::copy_n(projected + attention.places[head] * head_dim, head_dim, heads + head * head_dim);
  for (size_t i = 0; attention.clip && i < attention.places.size() * head_dim; ++i)
    heads[i] = std::clamp(heads[i], -attention.clip, attention.clip);

  const auto apply_norm = [&](const std::optional<Norm>& norm, float* values, int64_t width) {
    const int64_t part = attention.norms_all_heads ? width : head_dim;
    for (int64_t start = 0; norm && start < width; start += part) {
      const bool is_shared_by_heads = norm->weight.rows * norm->weight.cols == part;
      normalize(*norm, values + start, part, values + start, is_shared_by_heads ? 0 : start);
    }
  };
  const auto apply_norms = [&] {
    apply_norm(attention.query_norm, heads, query_width);
    apply_norm(attention.key_norm, heads + query_width, attention.kv_heads * head_dim);
  };
  if (!attention.norms_after_rotary) apply_norms();
  if (const auto& rotary = attention.rotary) {
    const size_t mark = worker.mark();
    const Tables& tables = call.tables[context.tables];
    const Rows angles = worker.own_rows(2, rotary->pairs(tables.cos));
    read_angles(*rotary, tables.cos, row, call.step, 1, angles[0]);
    read_angles(*rotary, tables.sin, row, call.step, rotary->is_reversed ? -1 : 1, angles[1]);
    for (int64_t head = 0; head < attention.heads + attention.kv_heads; ++head)
      rotate(*rotary, angles.width, angles[0], angles[1], heads + head * head_dim);
    worker.release(mark);
  }
  if (attention.norms_after_rotary) apply_norms();
}

OSLO_FUNCTION Vec masked(const View& mask, int64_t offset, int n, Vec scores) {
  if (mask.dtype != Dtype::kBool) return scores + load_parameter(mask, offset, n);
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes shown = read<Bytes>(static_cast<const uint8_t*>(mask.data) + offset, n);
  return __builtin_convertvector(shown, Bits) != 0 ? scores : splat(-kInfinity);
}

// out += weights @ values, for kCount heads at a time and the rest in one go. weights: (heads, tokens).
template <int kCount, class T>
void add_values(const View& values, Rows weights, Rows out) {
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
            __builtin_prefetch(features + kTokensAhead * values.pitch + i * kLanes, 0, 2);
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
  if constexpr (kCount > 1) add_values<kCount - 1, T>(values, weights, out);
}

// The keys of one chunk, for the query heads that share one KV head.
struct Task {
  int64_t row, kv_head, first, last;
  Reach reach;
};

// Each row of `out` gets one head's sum of weight * value, then its largest score, and then its sum of weights.
template <class T>
void attend_chunk(Worker& worker, const Attention& attention, const Context& context, const Call& call,
                  const Task& task, Rows queries, Rows out) {
  const int64_t head_dim = attention.head_dim, group = out.count, count = task.last - task.first;
  const size_t mark = worker.mark();
  const Rows scores = worker.own_rows(group, count);
  const auto of_cache = [&](const View& cache, int64_t place, int64_t length) {
    return View{cache.at<T>(task.row, task.kv_head, place), cache.dtype, {}, {}, length, head_dim, cache.stride[2]};
  };
  const auto prefetch = [&](const View& cache) {
    const int64_t tokens = task.reach.slots ? count : std::min(count, kTokensAhead);  // the kernels ask for the rest
    for (int64_t token = task.first; token < task.first + tokens; ++token) {
      const T* features = cache.at<T>(task.row, task.kv_head, task.reach.place(token));
      for (int64_t i = 0; i < head_dim; i += 64 / sizeof(T)) __builtin_prefetch(features + i, 0, 2);
    }
  };
  prefetch(context.keys);
  task.reach.for_runs(task.first, task.last, [&](int64_t token, int64_t place, int64_t length) {
    multiply_floats(of_cache(context.keys, place, length), queries, 0, length,
                    scores.columns(token - task.first, length));
  });
  prefetch(context.values);
  for (int64_t member = 0; member < group; ++member) {
    float* line = scores[member];
    std::fill_n(out[member], head_dim, 0.f);
    const int64_t mask_start =
        call.mask.offset(task.row, task.kv_head * group + member, 0) + task.first - call.first_masked;
    Vec tops = splat(kLowest), totals{};
    for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
      Vec v = capped(load(line + i, n) * attention.scale, attention.softcap).value;
      v = first(n, call.mask ? masked(call.mask, mask_start + i, n, v) : v, -kInfinity);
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
  task.reach.for_runs(task.first, task.last, [&](int64_t token, int64_t place, int64_t length) {
    add_values<4, T>(of_cache(context.values, place, length), scores.columns(token - task.first, length), out);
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

Rows attend(Worker& worker, const Attention& attention, const Context& context, const Call& call, Input input) {
  const int64_t rows = input.rows.count, head_dim = attention.head_dim, kv_heads = attention.kv_heads;
  const int64_t group = attention.heads / kv_heads, query_width = attention.heads * head_dim;
  const Rows projected = multiply(worker, attention.inputs.data(), attention.inputs.size(), input);

  // Every row's token is stored before any row attends, since rows may be consecutive tokens of one prompt.
  const int64_t width = attention.places.size() * head_dim, pitch = round_up(width, kFloatsInLine);
  const Rows heads{worker.shared(rows * pitch), rows, width, pitch};
  for (auto [row, end] = worker.part_of(rows); row < end; ++row) {
    prepare_heads(worker, attention, context, call, row, projected[row], heads[row]);
    const int64_t place = Reach(attention, context, call, row).place(call.seen - 1);
    const float* source = heads[row] + query_width;
    for (const View* cache : {&context.keys, &context.values}) {
      for (int64_t head = 0; head < kv_heads; ++head, source += head_dim)
        with_type(*cache, [&, row = row](auto type) {
          convert(source, head_dim, cache->at<decltype(type)>(row, head, place));
        });
    }
  }
  worker.wait();

  int64_t tasks = 0;
  for (int64_t row = 0; row < rows; ++row) tasks += kv_heads * Reach(attention, context, call, row).chunks();
  const int64_t result_pitch = round_up(head_dim + 2, kFloatsInLine);
  const Rows results{worker.shared(tasks * group * result_pitch), tasks * group, head_dim + 2, result_pitch};
  for (int64_t row = 0, index = 0; row < rows; ++row) {
    const Reach reach(attention, context, call, row);
    for (int64_t first = reach.begin; first < reach.end; first += kChunk) {
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head, ++index) {
        if (index % worker.threads() != worker.index()) continue;
        const Task task{row, kv_head, first, std::min(reach.end, first + kChunk), reach};
        with_type(context.keys, [&](auto type) {
          const Rows queries{heads[row] + kv_head * group * head_dim, group, head_dim, head_dim};
          attend_chunk<decltype(type)>(worker, attention, context, call, task, queries,
                                       results.rows(index * group, group));
        });
      }
    }
  }
  worker.wait();

  const Rows attended = worker.own_rows(rows, query_width);
  for (int64_t row = 0, first_result = 0; row < rows; ++row) {
    const int64_t chunks = Reach(attention, context, call, row).chunks();
    for (int64_t head = 0; head < attention.heads; ++head) {
      const Rows of_head{results[first_result + head], chunks, results.width, attention.heads * results.pitch};
      const float sink = attention.sinks ? load_parameter(attention.sinks, head, 1)[0] : -kInfinity;
      merge_chunks(of_head, head_dim, sink, attended[row] + head * head_dim);
    }
    first_result += chunks * attention.heads;
    for_vectors(attention.has_gate ? query_width : 0, [&](int64_t i, int n) OSLO_INLINE {
      const Vec gate = load(projected[row] + width + i, n);
      store(attended[row] + i, n, times_sigmoid(load(attended[row] + i, n), gate, Vec{}).value);
    });
    if (attention.inner_norm) normalize(*attention.inner_norm, attended[row], query_width, attended[row]);
  }
  return multiply(worker, &attention.out, 1, {attended, input.adapters});
}

}  // namespace oslo::decode
