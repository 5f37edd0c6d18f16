// The attention branches: the heads of each row's token, their place in the cache, and the output layer.
#include <cmath>

#include "../matvec.h"
#include "pass.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

// RoPE for one row. It takes memory of the thread's.
class Rotation {
 public:
  Rotation(Pass& pass, const std::optional<Rotary>& rotary, const KeyContext& context, int64_t row) {
    const Call& call = pass.call;
    if (!rotary || call.tables.empty()) return;
    const Tables& tables = call.tables[context.tables];
    is_interleaved_ = rotary->is_interleaved;
    angles_ = pass.worker.own_rows(2, rotary->pairs(tables.cos));
    const auto read = [&](const View& table, float sign, float* out) {
      const int64_t start = call.flat ? table.offset(0, 0, row) : table.offset(0, row, call.step);
      for (int64_t pair = 0; pair < angles_.width; ++pair)
        out[pair] = sign * load_parameter(table, start + pair * rotary->angle_step, 1)[0];
    };
    read(tables.cos, 1, angles_[0]);
    read(tables.sin, rotary->is_reversed ? -1 : 1, angles_[1]);
  }

  void apply(float* head) const {
    const int64_t pairs = angles_.width;
    const float *cos = angles_[0], *sin = angles_[1];
    const auto turn = [&](int64_t pair, float& first, float& second) OSLO_INLINE {
      const float a = first, b = second;
      first = a * cos[pair] - b * sin[pair];
      second = b * cos[pair] + a * sin[pair];
    };
    if (is_interleaved_)
      for (int64_t pair = 0; pair < pairs; ++pair) turn(pair, head[2 * pair], head[2 * pair + 1]);
    else
      for (int64_t pair = 0; pair < pairs; ++pair) turn(pair, head[pair], head[pairs + pair]);
  }

 private:
  Rows angles_;
  bool is_interleaved_ = false;
};

const Reach* reaches_of(Pass& pass, const KeyContext& context, int64_t rows) {
  Reach* reaches = pass.worker.own<Reach>(rows);
  for (int64_t row = 0; row < rows; ++row) reaches[row] = pass.call.reach(context, row);
  return reaches;
}

// Writes the keys or the values of a row's new token. Returns what follows them in `source`.
const float* store_heads(const View& cache, const Reach& reach, int64_t row, const float* source) {
  with_type(cache, [&](auto type) {
    for (int64_t head = 0; head < cache.size[1]; ++head, source += cache.cols)
      convert(source, cache.cols, reach.at<decltype(type)>(cache, row, head, reach.end - 1));
  });
  return source;
}

// Calls prepare(row) on one thread for each row, and waits. So every row's token is stored before any row attends, as
// consecutive tokens of one prompt need.
template <class Prepare>
void prepare_rows(Worker& worker, int64_t rows, Prepare prepare) {
  for (auto [row, end] = worker.part_of(rows); row < end; ++row) {
    const size_t mark = worker.mark();
    prepare(row);
    worker.release(mark);
  }
  worker.wait();
}

// Puts one row's heads in order, and applies the clip, the norms and RoPE. heads: queries, keys and then values.
void prepare_heads(const Attention& attention, const Rotation& rotation, const float* projected, float* heads) {
  const int64_t head_dim = attention.head_dim, kv_heads = attention.has_keys() ? attention.kv_heads : 0;
  for (size_t head = 0; head < attention.places.size(); ++head)
    std::copy_n(projected + attention.places[head] * head_dim, head_dim, heads + head * head_dim);
  for (size_t i = 0; attention.clip && i < attention.places.size() * head_dim; ++i)
    heads[i] = std::clamp(heads[i], -attention.clip, attention.clip);

  const auto apply_norm = [&](const std::optional<Norm>& norm, int64_t first_head, int64_t count) {
    float* values = heads + first_head * head_dim;
    const int64_t width = count * head_dim;
    if (norm) normalize_parts(*norm, values, width, attention.norms_all_heads ? width : head_dim, values);
  };
  const auto apply_norms = [&] {
    apply_norm(attention.query_norm, 0, attention.heads);
    apply_norm(attention.key_norm, attention.heads, kv_heads);
    apply_norm(attention.value_norm, attention.heads + kv_heads, kv_heads);
  };
  if (!attention.norms_after_rotary) apply_norms();
  for (int64_t head = 0; head < attention.heads + kv_heads; ++head) rotation.apply(heads + head * head_dim);
  if (attention.norms_after_rotary) apply_norms();
}

void apply_gates(const Attention& attention, const float* projected, float* attended) {
  for (const int64_t place : attention.gates) {
    const float* gate = projected + place * attention.head_dim;
    for_vectors(attention.head_dim, [&](int64_t i, int n) OSLO_INLINE {
      store(attended + i, n, times_sigmoid(load(attended + i, n), load(gate + i, n), Vec{}).value);
    });
    attended += attention.head_dim;
  }
}

void turn_shared(const LatentAttention& attention, const Rotation& rotation, const float* source, float* out) {
  const int64_t width = attention.shared_dim;
  for (int64_t i = 0; i < width; ++i) out[attention.sorts_pairs ? i % 2 * (width / 2) + i / 2 : i] = source[i];
  rotation.apply(out);
}

// So many rows of the matrix that expands the latents, from the `first` of a head's on.
View expansion_of(const LatentAttention& attention, const View& all, int64_t head, int64_t first, int64_t count) {
  View part = all;
  const int64_t row = head * (attention.own_dim + attention.value_dim) + first;
  with_type(all, [&](auto type) { part.data = all.row<decltype(type)>(row); });
  part.rows = part.size[2] = count;
  return part;
}

// Takes the queries' own features back through the keys' matrix, so that they meet the latents themselves.
void absorb_keys(Worker& worker, const LatentAttention& attention, const View& expansion, Rows queries, Rows absorbed) {
  const int64_t latent_dim = attention.latent_dim, own_dim = attention.own_dim;
  for (auto [head, end] = worker.part_of(attention.heads); head < end; ++head) {
    const View matrix = expansion_of(attention, expansion, head, 0, own_dim);
    const Rows x = queries.columns(head * (own_dim + attention.shared_dim), own_dim);
    const Rows out = absorbed.columns(head * (latent_dim + attention.shared_dim), latent_dim);
    for (int64_t row = 0; row < out.count; ++row) std::fill_n(out[row], latent_dim, 0.f);
    with_type(matrix, [&](auto type) {
      using T = decltype(type);
      add_matvec(Operand<T>{matrix.row<T>(0), latent_dim, own_dim, matrix.pitch, true}, x.data, out.data, x.count,
                 x.pitch, out.pitch);
    });
  }
}

}  // namespace

Rows run_body(Pass& pass, const Attention& attention, Input input) {
  Worker& worker = pass.worker;
  const Call& call = pass.call;
  const KeyContext& context = *pass.next_keys++;
  const int64_t rows = input.rows.count, query_width = attention.heads * attention.head_dim;
  const Rows projected = pass.multiply(attention.inputs.data(), attention.inputs.size(), input);

  const Reach* reaches = reaches_of(pass, context, rows);
  const Rows heads = pass.shared_rows(rows, attention.places.size() * attention.head_dim);
  prepare_rows(worker, rows, [&](int64_t row) {
    prepare_heads(attention, Rotation(pass, attention.rotary, context, row), projected[row], heads[row]);
    if (!attention.has_keys()) return;
    const float* values = store_heads(context.keys, reaches[row], row, heads[row] + query_width);
    store_heads(context.values, reaches[row], row, values);
  });

  const CachedAttention cached{context.keys,    context.values,  call.mask,         attention.sinks, call.first_masked,
                               attention.heads, attention.scale, attention.softcap, reaches};
  const ChunkResults results = attend_chunks(worker, cached, heads);
  const Rows attended = pass.by_row(rows, query_width, [&](int64_t row, float* out) {
    merge_row(cached, results, row, out);
    apply_gates(attention, projected[row], out);
    if (attention.inner_norm) normalize(*attention.inner_norm, out, query_width, out);
  });
  return pass.multiply(&attention.out, 1, {attended, input.adapters});
}

Rows run_body(Pass& pass, const LatentAttention& attention, Input input) {
  Worker& worker = pass.worker;
  const Call& call = pass.call;
  const KeyContext& context = *pass.next_keys++;
  const int64_t rows = input.rows.count, heads = attention.heads, latent_dim = attention.latent_dim;
  const int64_t key_dim = latent_dim + attention.shared_dim, query_dim = attention.own_dim + attention.shared_dim;
  const Rows projected = pass.multiply(attention.inputs.data(), attention.inputs.size(), input);
  const Rows latents = projected.columns(projected.width - key_dim, key_dim);
  Rows queries = projected.columns(0, projected.width - key_dim);
  if (attention.query_up) {
    const Rows normalized = pass.by_row(rows, queries.width, [&](int64_t row, float* out) {
      normalize(*attention.query_norm, queries[row], queries.width, out);
    });
    queries = pass.multiply(&*attention.query_up, 1, {normalized, input.adapters});
  }

  const Reach* reaches = reaches_of(pass, context, rows);
  const Rows absorbed = pass.shared_rows(rows, heads * key_dim);
  absorb_keys(worker, attention, context.expansion, queries, absorbed);
  prepare_rows(worker, rows, [&](int64_t row) {
    const Rotation rotation(pass, attention.rotary, context, row);
    for (int64_t head = 0; head < heads; ++head) {
      const float* shared = queries[row] + head * query_dim + attention.own_dim;
      turn_shared(attention, rotation, shared, absorbed[row] + head * key_dim + latent_dim);
    }
    float* key = worker.own<float>(key_dim);
    normalize(attention.latent_norm, latents[row], latent_dim, key);
    turn_shared(attention, rotation, latents[row] + latent_dim, key + latent_dim);
    store_heads(context.keys, reaches[row], row, key);
  });

  const CachedAttention cached{context.keys, context.values,  call.mask, View{}, call.first_masked,
                               heads,        attention.scale, 0,         reaches};
  const ChunkResults results = attend_chunks(worker, cached, absorbed);
  const Rows attended =
      pass.by_row(rows, heads * latent_dim, [&](int64_t row, float* out) { merge_row(cached, results, row, out); });
  const int64_t value_dim = attention.value_dim;
  const Rows values = pass.shared_rows(rows, heads * value_dim);
  for (auto [head, end] = worker.part_of(heads); head < end; ++head) {
    multiply_floats(expansion_of(attention, context.expansion, head, attention.own_dim, value_dim),
                    attended.columns(head * latent_dim, latent_dim), 0, value_dim,
                    values.columns(head * value_dim, value_dim));
  }
  worker.wait();
  return pass.multiply(&attention.out, 1, {values, input.adapters});
}

}  // namespace oslo::decode
