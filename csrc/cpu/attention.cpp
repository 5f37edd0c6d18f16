// Attention that never stores the score matrix. A thread holds the scores of one strip of queries, for the keys that
// they can reach. The backward pass computes them again, so the forward pass keeps nothing but its inputs.
#include <atomic>

#include "products.h"
#include "strips.h"

namespace oslo {
namespace {

using namespace strips;

// In decoding, packing the keys would cost more than using them.
template <class T>
void attend_one_query(const Problem& problem, int64_t batch, int64_t head, const View& out) {
  static thread_local Scratch scratch[3];
  const Strip strip(problem, batch, head, 0);
  const int64_t width = out.cols, count = strip.count(), begin = strip.keys.begin, source = problem.key_head(head);
  float *query = scratch[0].get(width), *scores = scratch[1].get(count + kLanes), *sums = scratch[2].get(width);
  convert(problem.q.at<T>(batch, head, 0), width, query);
  std::fill_n(scores, count, 0.f);
  std::fill_n(sums, width, 0.f);
  add_matvec(head_of<T>(problem.k, batch, source).part(begin, count, 0, width), query, scores);
  const float share = strip.exponentiate(0, scores);
  const RowMask kept = strip.kept(0);
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, kLanes, load(scores + i, kLanes) * kept.at(begin + i));
  add_matvec(head_of<T>(problem.v, batch, source, true).part(0, width, begin, count), scores, sums);
  convert(sums, width, out.at<T>(batch, head, 0), share);
}

// The first four are by head.
struct Gradients {
  View out, q, k, v, bias, sinks;
};

struct KeysAndValues {
  Right keys, values, keys_by_feature;
  float *key_sums, *value_sums;  // their gradients
};

// Returns these queries' part of the gradient of the head's sink.
template <class T>
float attend_backward(const Strip& strip, const KeysAndValues& held, const Gradients& gradients) {
  static thread_local Scratch scratch[7], for_spread[2];
  const Problem& problem = strip.problem;
  const View &dout = gradients.out, &dq = gradients.q, &dbias = gradients.bias;
  const int64_t pitch = problem.score_pitch(), count = strip.count(), begin = strip.keys.begin;
  float* scores = strip.score<T>(problem.q, held.keys, scratch[0], scratch[1]);
  float* dweights = strip.score<T>(dout, held.values, scratch[0], scratch[2]);
  Packed<T>*weights = scratch[3].get<Packed<T>>(kStrip * pitch), *dscores = scratch[4].get<Packed<T>>(kStrip * pitch);
  float* slopes = problem.cap != 0 ? scratch[6].get(pitch) : nullptr;

  float dsink = 0;
  for (int64_t row = 0; row < strip.rows; ++row) {
    float *line = scores + row * pitch, *dline = dweights + row * pitch;
    Packed<T>*weight_line = weights + row * pitch, *dscore_line = dscores + row * pitch;
    const RowMask kept = strip.kept(row);
    float sink_probability;
    const float share = strip.exponentiate(row, line, slopes, &sink_probability);
    Vec along{};
    for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
      const Vec weight = load(line + i, kLanes) * share * kept.at(begin + i), term = weight * load(dline + i, n);
      along += term;
      store(weight_line + i, kLanes, weight);
      store(dline + i, kLanes, term);
    });
    const float level = sum(along) * share, scale = problem.scale;
    dsink -= sink_probability * sum(along);
    const Span band = strip.visible(row).band();
    float* bias_sums = dbias ? dbias.at<float>(strip.batch, strip.head, strip.first + row) + begin : nullptr;
    for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
      const Vec dlogit = within(band, begin + i, load(dline + i, kLanes) - load(line + i, kLanes) * level, 0);
      add_to(bias_sums, i, n, dlogit);
      store(dscore_line + i, kLanes, slopes ? dlogit * scale * load(slopes + i, kLanes) : dlogit * scale);
    });
    for (int64_t i = round_up(count, kLanes); i < count + kTileRows; i += kLanes) {
      store(weight_line + i, kLanes, Vec{});
      store(dscore_line + i, kLanes, Vec{});
    }
  }
  strip.mix<T>(dscores, held.keys_by_feature, nullptr, dq, scratch[5]);
  strip.spread<T>(dscores, problem.q, held.key_sums, for_spread);
  strip.spread<T>(weights, dout, held.value_sums, for_spread);
  return dsink;
}

// For the query heads that share one head of the keys' gradient.
template <class T>
void attend_group_backward(const Problem& problem, int64_t batch, int64_t group, const Gradients& gradients) {
  static thread_local Scratch scratch[5];
  const View &k = problem.k, &v = problem.v;
  const int64_t group_size = problem.heads() / gradients.k.size[1], source = problem.key_head(group * group_size);
  const int64_t pitch = problem.feature_pitch(), sums = (k.size[2] + kTileRows) * pitch;
  const KeysAndValues held{pack_right(head_of<T>(k, batch, source), scratch[0]),
                           pack_right(head_of<T>(v, batch, source), scratch[1]),
                           pack_right(head_of<T>(k, batch, source, true), scratch[2]), scratch[3].get(sums),
                           scratch[4].get(sums)};
  std::fill_n(held.key_sums, sums, 0.f);
  std::fill_n(held.value_sums, sums, 0.f);
  for (int64_t head = group * group_size; head < (group + 1) * group_size; ++head) {
    float dsink = 0;
    for (int64_t first = 0; first < problem.band.queries; first += kStrip)
      dsink += attend_backward<T>({problem, batch, head, first}, held, gradients);
    if (gradients.sinks) gradients.sinks.row<float>(batch)[head] = dsink;
  }
  for (int64_t key = 0; key < k.size[2]; ++key) {
    convert(held.key_sums + key * pitch, k.cols, gradients.k.at<T>(batch, group, key));
    convert(held.value_sums + key * pitch, k.cols, gradients.v.at<T>(batch, group, key));
  }
}

}  // namespace

void attention_forward(View q, View k, View v, View mask, View bias, View sinks, View seed, View out, float scale,
                       float cap, bool is_causal, int window, double p) {
  if (!q.rows) return;
  out = by_head(out);
  const Problem problem{q, k, v, mask, sinks, scale, cap, {is_causal, window, q.size[2], k.size[2]}, {p, seed}, bias};
  const int64_t heads = problem.heads(), all_heads = q.size[0] * heads, strips = ceil_div(q.size[2], kStrip);
  const int runs = threads_for(all_heads * strips, problem.elements());
  // Where heads do not share out evenly, each is cut into parts that take every n-th strip, and so cost about the same.
  const int64_t parts = all_heads % runs ? std::min<int64_t>(strips, runs) : 1, items = all_heads * parts;
  std::atomic<int64_t> next = 0;
  with_type(q, [&](auto type) {
    using T = decltype(type);
    in_parallel(runs, [&](int) {
      static thread_local Scratch scratch[2];
      int64_t packed = -1;
      Right keys{}, values{};
      for (int64_t item; (item = next++) < items;) {
        const int64_t batch = item / parts / heads, head = item / parts % heads, source = problem.key_head(head);
        if (q.size[2] == 1) {
          attend_one_query<T>(problem, batch, head, out);
          continue;
        }
        if (const int64_t wanted = batch * heads + source; wanted != packed) {
          keys = pack_right(head_of<T>(k, batch, source), scratch[0]);
          values = pack_right(head_of<T>(v, batch, source, true), scratch[1]);
          packed = wanted;
        }
        for (int64_t strip = item % parts; strip < strips; strip += parts)
          attend<T>({problem, batch, head, strip * kStrip}, keys, values, out);
      }
    });
  });
}

void attention_backward(View dout, View q, View k, View v, View mask, View bias, View sinks, View seed, View dq, View dk,
                        View dv, View dbias, View dsinks, float scale, float cap, bool is_causal, int window, double p) {
  const Problem problem{q, k, v, mask, sinks, scale, cap, {is_causal, window, q.size[2], k.size[2]}, {p, seed}, bias};
  const Gradients gradients{by_head(dout), by_head(dq), by_head(dk), by_head(dv), dbias, dsinks};
  // Rows that share a bias add to one gradient, so one thread takes a group's rows, in order.
  const int64_t batches = q.size[0], together = dbias && dbias.size[0] < batches ? batches : 1;
  const int64_t items = batches * gradients.k.size[1];
  const int runs = threads_for(items / together, problem.elements());
  std::atomic<int64_t> next = 0;
  with_type(q, [&](auto type) {
    using T = decltype(type);
    in_parallel(runs, [&](int) {
      for (int64_t first; (first = next.fetch_add(together)) < items;) {
        for (int64_t item = first; item < first + together; ++item)
          attend_group_backward<T>(problem, item % batches, item / batches, gradients);
      }
    });
  });
}

}  // namespace oslo
