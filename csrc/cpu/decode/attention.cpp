// The attention branch: the heads of one new token in each row, their place in the cache, and the output layer.
#include <cmath>

#include "../matvec.h"
#include "cached_attention.h"
#include "step.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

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

}  // namespace

Rows run_body(Worker& worker, const Attention& attention, Pass& pass, Input input) {
  const Call& call = pass.call;
  const Context& context = *pass.next_context++;
  const int64_t rows = input.rows.count, head_dim = attention.head_dim, kv_heads = attention.kv_heads;
  const int64_t query_width = attention.heads * head_dim;
  const Rows projected = multiply(worker, attention.inputs.data(), attention.inputs.size(), input);

  Reach* reaches = worker.own<Reach>(rows);
  for (int64_t row = 0; row < rows; ++row)
    reaches[row] = {first_visible(attention, context, call.seen), call.seen, context.dropped, nullptr};

  // Every row's token is stored before any row attends, since rows may be consecutive tokens of one prompt.
  const int64_t width = attention.places.size() * head_dim, pitch = round_up(width, kFloatsInLine);
  const Rows heads{worker.shared(rows * pitch), rows, width, pitch};
  for (auto [row, end] = worker.part_of(rows); row < end; ++row) {
    prepare_heads(worker, attention, context, call, row, projected[row], heads[row]);
    const float* source = heads[row] + query_width;
    for (const View* cache : {&context.keys, &context.values}) {
      for (int64_t head = 0; head < kv_heads; ++head, source += head_dim)
        with_type(*cache, [&, row = row](auto type) {
          convert(source, head_dim, reaches[row].at<decltype(type)>(*cache, row, head, call.seen - 1));
        });
    }
  }
  worker.wait();

  const CachedAttention cached{context.keys,    context.values,  call.mask,         attention.sinks, call.first_masked,
                               attention.heads, attention.scale, attention.softcap, reaches};
  const ChunkResults results = attend_chunks(worker, cached, heads);
  const Rows attended = worker.own_rows(rows, query_width);
  for (int64_t row = 0; row < rows; ++row) {
    merge_row(cached, results, row, attended[row]);
    for_vectors(attention.has_gate ? query_width : 0, [&](int64_t i, int n) OSLO_INLINE {
      const Vec gate = load(projected[row] + width + i, n);
      store(attended[row] + i, n, times_sigmoid(load(attended[row] + i, n), gate, Vec{}).value);
    });
    if (attention.inner_norm) normalize(*attention.inner_norm, attended[row], query_width, attended[row]);
  }
  return multiply(worker, &attention.out, 1, {attended, input.adapters});
}

}  // namespace oslo::decode
