// Attention for a strip of neighbouring queries, over keys and values that are packed for the tiles of a product.
// attention.cpp and paged_attention.cpp share it.
#pragma once

#include "matvec.h"
#include "scores.h"
// After the vectors that it computes on.
#include "../common/formulas.h"

namespace oslo::strips {

constexpr int64_t kStrip = 48;  // queries: a multiple of kTileRows and of kLanes

// One head's (length, width) matrix, with its positions as the lines or, if `by_feature`, its features.
template <class T>
Operand<T> head_of(const View& view, int64_t batch, int64_t head, bool by_feature = false) {
  const int64_t length = view.size[2], width = view.cols;
  return {view.at<T>(batch, head, 0), by_feature ? width : length, by_feature ? length : width, view.stride[2],
          by_feature};
}

// (batch, length, heads, width) as (batch, heads, length, width).
inline View by_head(View view) {
  std::swap(view.size[1], view.size[2]);
  std::swap(view.stride[1], view.stride[2]);
  return view;
}

struct Problem {
  View q, k, v, mask, sinks;
  float scale, cap;
  Band band;
  Dropout dropout;
  View bias{};

  int64_t heads() const { return q.size[1]; }
  int64_t key_head(int64_t head) const { return head / (heads() / k.size[1]); }
  int64_t elements() const { return 2 * q.rows * band.keys * q.cols; }
  int64_t score_pitch() const { return padded(round_up(band.keys, kTileCols) + 2 * kTileRows); }
  int64_t feature_pitch() const { return round_up(std::max(q.cols, v.cols), kTileCols); }
};

// Some neighbouring queries of one head.
struct Strip {
  const Problem& problem;
  int64_t batch, head, first, rows;
  Span keys;  // that any of them reaches, from the start of a panel

  Strip(const Problem& problem, int64_t batch, int64_t head, int64_t first)
      : problem(problem), batch(batch), head(head), first(first), rows(std::min(kStrip, problem.band.queries - first)) {
    keys = {problem.band.keys, 0};
    for (int64_t row = 0; row < rows; ++row) {
      const Span reach = visible(row).reach();
      if (reach.begin < reach.end) keys = {std::min(keys.begin, reach.begin), std::max(keys.end, reach.end)};
    }
    keys.begin = std::min(keys.begin, keys.end) / kTileCols * kTileCols;
  }

  int64_t count() const { return keys.end - keys.begin; }
  QueryMask visible(int64_t row) const { return {problem.mask, problem.band, batch, head, first + row}; }
  RowMask kept(int64_t row) const {
    return {problem.dropout, (batch * problem.heads() + head) * problem.band.queries + first + row};
  }

  // Turns a row's products into its weights, less the factor that it returns. With a soft cap, `slopes` gets the cap's.
  float exponentiate(int64_t row, float* line, float* slopes = nullptr, float* sink_probability = nullptr) const {
    const float scale = problem.scale, cap = problem.cap;
    if (cap != 0) {
      const auto at = [=](int64_t i, int n) OSLO_INLINE { return capped(load(line + i, n) * scale, cap); };
      map_vectors(count(), at, [=](int64_t i, int, Point point) OSLO_INLINE {
        store(line + i, kLanes, point.value);
        if (slopes) store(slopes + i, kLanes, point.slope);
      });
    }
    float factor = cap != 0 ? 1 : scale;
    if (problem.bias) {
      with_type(problem.bias, [&](auto type) {
        const auto* added = problem.bias.at<decltype(type)>(batch, head, first + row) + keys.begin;
        for_vectors(count(), [=](int64_t i, int n) OSLO_INLINE {
          store(line + i, kLanes, load(line + i, n) * factor + load(added + i, n));
        });
      });
      factor = 1;
    }
    Sink sink{problem.sinks ? problem.sinks.row<float>(0)[head] : 0};
    const float share =
        visible(row).exponentiate<float>(line, factor, keys, line, nullptr, problem.sinks ? &sink : nullptr);
    if (sink_probability) *sink_probability = sink.probability;
    return share;
  }

  // These rows of `queries` against every key in reach: (rows, count).
  template <class T>
  float* score(const View& queries, Right by_key, Scratch& packed, Scratch& result) const {
    const Operand<T> source = head_of<T>(queries, batch, head).part(first, rows, 0, queries.cols);
    float* scores = result.get(kStrip * problem.score_pitch());
    multiply<T>(pack_left(source, packed), rows, by_key.from(keys.begin, 0), count(), words_in<T>(queries.cols), scores,
                problem.score_pitch(), false);
    return scores;
  }

  // Sets these rows of `out` to weights (rows, count) times the keys' vectors, each row times its factor.
  template <class T>
  void mix(const Packed<T>* weights, Right by_feature, const float* factors, const View& out, Scratch& scratch) const {
    const int64_t pitch = problem.feature_pitch();
    float* sums = scratch.get(kStrip * pitch);
    const Left left{reinterpret_cast<const Word*>(weights), problem.score_pitch() / kPerWord<T>, 1};
    multiply<T>(left, rows, by_feature.from(0, keys.begin / kPerWord<T>), out.cols, words_in<T>(count()), sums, pitch,
                false);
    for (int64_t row = 0; row < rows; ++row)
      convert(sums + row * pitch, out.cols, out.at<T>(batch, head, first + row), factors ? factors[row] : 1);
  }

  // The other way: adds weights' (count, rows) times these rows of `queries` to the keys' sums.
  template <class T>
  void spread(const Packed<T>* weights, const View& queries, float* sums, Scratch (&scratch)[2]) const {
    const int64_t pitch = problem.score_pitch();
    Left left{reinterpret_cast<const Word*>(weights), 1, pitch};
    if constexpr (kPerWord<T> == 2) {
      Word* paired = scratch[0].get<Word>(kStrip * pitch);
      pack<true>(Operand<T>{weights, round_up(count(), kTileRows), rows, pitch, true}, paired, pitch, kTileCols);
      left.data = paired;
    }
    const Operand<T> source = head_of<T>(queries, batch, head, true).part(0, queries.cols, first, rows);
    // The last tile's rows past `count` would add rubbish to other keys' sums, were the weights not zero there.
    multiply<T>(left, count(), pack_right(source, scratch[1]), queries.cols, words_in<T>(rows),
                sums + keys.begin * problem.feature_pitch(), problem.feature_pitch(), true);
  }
};

template <class T>
void attend(const Strip& strip, Right keys, Right values, const View& out) {
  static thread_local Scratch scratch[4];
  const int64_t pitch = strip.problem.score_pitch(), count = strip.count(), begin = strip.keys.begin;
  float* scores = strip.score<T>(strip.problem.q, keys, scratch[0], scratch[1]);
  Packed<T>* weights = scratch[2].get<Packed<T>>(kStrip * pitch);
  float shares[kStrip];
  for (int64_t row = 0; row < strip.rows; ++row) {
    float* line = scores + row * pitch;
    shares[row] = strip.exponentiate(row, line);
    const RowMask kept = strip.kept(row);
    for (int64_t i = 0; i < count; i += kLanes)
      store(weights + row * pitch + i, kLanes, load(line + i, kLanes) * kept.at(begin + i));
  }
  strip.mix<T>(weights, values, shares, out, scratch[3]);
}

}  // namespace oslo::strips
