// Attention over a paged cache for a module that runs by itself, outside the decoding step.
#include <stdexcept>

#include "decode/cached_attention.h"
#include "matvec.h"
#include "products.h"
#include "scores.h"

namespace oslo {
namespace {

using decode::Reach, decode::Rows, decode::Worker;

struct Problem {
  View q, k, v, mask, storage, slots, out;
  int window;

  int64_t kv_heads() const { return k.size[1]; }
  const int64_t* slots_of(int64_t row) const { return slots.row<int64_t>(row); }

  // The positions that are neither padding nor beyond the window.
  Band band_of(int64_t row) const {
    const int64_t tokens = slots.cols - decode::first_token(slots_of(row), 0, slots.cols);
    return {true, std::max<int64_t>(window ? std::min<int64_t>(window, tokens) : tokens, 1), 1, slots.cols};
  }

  // The part of the band that some head sees. A model's window often comes in the mask alone.
  Reach reach_of(int64_t row) const {
    const Band band = band_of(row);
    Span span{band.keys, 0};
    for (int64_t head = 0; head < mask.size[1]; ++head) {
      const Span own = QueryMask(mask, band, row, head, 0).reach();
      if (own.begin < own.end) span = {std::min(span.begin, own.begin), std::max(span.end, own.end)};
    }
    return {std::min(std::max(span.begin, band.of(0).begin), span.end), span.end, 0, slots_of(row)};
  }

  // (1, kv_heads, slots, head_dim): the keys, or from the head after the last of those, the values.
  template <class T>
  View heads_from(int64_t first) const {
    const int64_t head_dim = q.cols, heads = kv_heads(), count = storage.rows, pitch = storage.pitch;
    T* data = storage.row<T>(0) + first * head_dim;
    return {data, q.dtype, {1, heads, count, head_dim}, {0, head_dim, pitch, 1}, heads * count, head_dim, pitch};
  }

  bool fits() const {
    const int64_t batch = q.size[0], heads = q.size[1], head_dim = q.cols;
    for (const View* view : {&q, &k, &v, &storage, &out}) {
      if (!*view || view->dtype != q.dtype || !has_plain_rows(*view)) return false;
    }
    for (const View* view : {&k, &v}) {
      const int64_t shape[] = {batch, kv_heads(), 1, head_dim};
      if (!std::equal(shape, shape + 4, view->size)) return false;
    }
    if (q.size[2] != 1 || heads % kv_heads() || storage.cols != 2 * kv_heads() * head_dim) return false;
    if (out.rows != batch * heads || out.cols != head_dim) return false;
    if (!slots || slots.dtype != Dtype::kInt64 || !has_plain_rows(slots) || slots.rows != batch) return false;
    if (mask) {
      const bool has_shape = (mask.size[0] == 1 || mask.size[0] == batch) &&
                             (mask.size[1] == 1 || mask.size[1] == heads) && mask.size[2] == 1 &&
                             mask.cols == slots.cols;
      if (!has_shape || !has_plain_rows(mask) || mask.dtype == Dtype::kFloat16 || mask.dtype == Dtype::kInt64)
        return false;
    }
    const auto is_in_storage = [&](int64_t slot) { return 0 < slot && slot < storage.rows; };
    for (int64_t row = 0; row < batch; ++row) {
      const Span span = band_of(row).of(0);
      if (!std::all_of(slots_of(row) + span.begin, slots_of(row) + span.end, is_in_storage)) return false;
    }
    return true;
  }
};

template <class T>
void store_new_token(const Problem& problem, int64_t row) {
  const int64_t head_dim = problem.q.cols;
  T* target = problem.storage.row<T>(problem.slots_of(row)[problem.slots.cols - 1]);
  for (const View* source : {&problem.k, &problem.v}) {
    for (int64_t head = 0; head < problem.kv_heads(); ++head)
      target = std::copy_n(source->at<T>(row, head, 0), head_dim, target);
  }
}

template <class T>
void attend(const Problem& problem, float scale) {
  static thread_local Scratch scratch;
  const int64_t batch = problem.q.size[0], heads = problem.q.size[1], head_dim = problem.q.cols;
  const Rows queries{scratch.get(batch * heads * head_dim), batch, heads * head_dim, heads * head_dim};
  std::vector<Reach> reaches;
  for (int64_t row = 0; row < batch; ++row) {
    store_new_token<T>(problem, row);
    reaches.push_back(problem.reach_of(row));
    for (int64_t head = 0; head < heads; ++head)
      convert(problem.q.at<T>(row, head, 0), head_dim, queries[row] + head * head_dim);
  }

  const View keys = problem.heads_from<T>(0), values = problem.heads_from<T>(problem.kv_heads());
  const decode::CachedAttention attention{keys, values, problem.mask, View{}, 0, heads, scale, 0, reaches.data()};
  const int64_t elements = 2 * batch * queries.width * problem.slots.cols;
  Worker::run(threads_for(elements, elements) > 1, [&](Worker& worker) {
    const Rows results = decode::attend_chunks(worker, attention, queries);
    float* merged = worker.own<float>(queries.width);
    for (auto [row, end] = worker.part_of(batch); row < end; ++row) {
      decode::merge_row(attention, results, row, merged);
      for (int64_t head = 0; head < heads; ++head)
        convert(merged + head * head_dim, head_dim, problem.out.row<T>(row * heads + head));
    }
  });
}

}  // namespace

void paged_attention(View q, View k, View v, View mask, View slots, View storage, View out, float scale, int window) {
  const Problem problem{q, k, v, mask, storage, slots, out, window};
  if (!problem.fits()) throw std::invalid_argument("The paged cache or the attention mask does not fit this batch.");
  with_type(q, [&](auto type) { attend<decltype(type)>(problem, scale); });
}

}  // namespace oslo
