// What the delta rule and the scan share: sharing heads among threads, moving a chunk of tokens between tensors and
// matrices, and the decays of a head within a chunk.
#pragma once

#include <atomic>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "matrix.h"
#include "recurrent.h"

namespace oslo::recurrent {

// Products of strong decays reach subnormal numbers, on which x86 CPUs are many times slower. They count as zero while
// this lives.
class FlushSubnormals {
#ifdef __SSE__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Some neighbouring heads of one row, which have the same keys.
struct Part {
  int64_t batch, group, index;  // the index counts the parts of all groups
  int64_t first_head, end_head;
};

// Calls body(part, a value of the element type) for each part of each group of the heads of `values`.
template <class Body>
void for_parts(const View& values, const View& keys, int parts, Body body) {
  const int64_t per_row = keys.size[2] * parts, items = values.size[0] * per_row, heads = values.size[2];
  std::atomic<int64_t> next = 0;
  in_parallel(threads_for(items, values.rows * values.cols * keys.cols), [&](int) {
    [[maybe_unused]] const FlushSubnormals flushing;
    for (int64_t item; (item = next++) < items;) {
      const int64_t index = item % per_row;
      const Part part{item / per_row, index / parts, index, heads * index / per_row, heads * (index + 1) / per_row};
      with_type(values, [&](auto type) { body(part, type); });
    }
  });
}

// Up to kChunk tokens of a row. The last chunk is filled with zeros, which leave a state as it is.
// As kChunk grows, a token costs more in the products within its chunk, and less in the passes over the state.
template <int64_t kChunk>
struct ChunkOf {
  int64_t batch, first, count;

  ChunkOf(int64_t batch, int64_t index, int64_t length)
      : batch(batch), first(index * kChunk), count(std::min(kChunk, length - first)) {}

  template <class T>
  void read(const View& view, int64_t head, Matrix target) const {
    const int64_t width = view.cols;
    for (int64_t t = 0; t < count; ++t) {
      const T* source = view.at<T>(batch, first + t, head);
      for_vectors(width, [=](int64_t i, int n) OSLO_INLINE { target(t, i) = load(source + i, n); });
      for (int64_t i = round_up(width, kLanes); i < target.cols; i += kLanes) target(t, i) = Vec{};
    }
    std::fill(target[count], target[kChunk], 0.f);
  }

  // Stores source(token, col).
  template <class T, class Source>
  void write(const View& view, int64_t head, Source source) const {
    for (int64_t t = 0; t < count; ++t) {
      T* target = view.at<T>(batch, first + t, head);
      for_vectors(view.cols, [=](int64_t i, int n) OSLO_INLINE { store(target + i, n, source(t, i)); });
    }
  }

  void read_numbers(const View& view, int64_t head, float* target) const {
    for (int64_t t = 0; t < kChunk; ++t) target[t] = t < count ? number(view, head, t) : 0;
  }

  OSLO_INLINE float& number(const View& view, int64_t head, int64_t t) const {
    return *view.at<float>(batch, first + t, head);
  }

  bool starts_at(const View& starts, int64_t t) const { return t < count && is_start(starts, batch, first + t); }

  // Does nothing for a chunk outside the row.
  template <class T>
  void prefetch(const View& view, int64_t head, Prefetcher& prefetcher) const {
    if (first < 0 || count <= 0) return;
    prefetcher.add(view.at<T>(batch, first, head), count, view.cols * sizeof(T), view.stride[1] * sizeof(T));
  }
};

// A head's state, or zeros if `view` is absent.
inline Matrix read_state(Arena& arena, int64_t rows, int64_t cols, const View& view, int64_t batch, int64_t head) {
  const Matrix state = arena.matrix(rows, cols);
  state.clear();
  if (!view) return state;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) state[row][col] = view.at<float>(batch, head, row)[col * view.stride[3]];
  }
  return state;
}

inline void write_state(const Matrix& state, const View& view, int64_t batch, int64_t head) {
  if (!view) return;
  for (int64_t row = 0; row < view.size[2]; ++row) {
    for (int64_t col = 0; col < view.cols; ++col)
      view.at<float>(batch, head, row)[col * view.stride[3]] = state[row][col];
  }
}

// For each row of two matrices that were packed as `transposed`, its dot product in them.
template <class T>
void dot_rows(const Factor& a, const Factor& b, int64_t rows, float* dots) {
  std::fill_n(dots, rows, 0.f);
  for (int64_t word = 0; word < std::min(a.words, b.words); word += 4) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      Vec& total = *reinterpret_cast<Vec*>(dots + row);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) total = multiply_add<T>(a.at(row, word + i), b.at(row, word + i), total);
    }
  }
}

// The factors by which a head's state shrinks within a chunk, where all its rows shrink alike.
template <int64_t kChunk>
struct HeadDecay {
  using Chunk = ChunkOf<kChunk>;

  alignas(64) float entering[kChunk];  // from before the chunk to each token
  const Matrix between;                // at [i][j] from token j to token i, and zero for j > i
  const float* const leaving;          // from each token to the last
  const int64_t state_rows;
  float* const across;  // from before the chunk to its last token, for each row of the state

  HeadDecay(Arena& arena, int64_t key_dim)
      : between(arena.matrix(kChunk, kChunk)),
        leaving(between[kChunk - 1]),
        state_rows(round_up(key_dim, kCols)),
        across(arena.take(state_rows)) {
    between.clear();
  }

  // Each span is summed by itself: a difference of running sums would cancel.
  void read(const Chunk& chunk, const View& log_decay, const View& starts, int64_t head) {
    float logs[kChunk], total = 0;
    chunk.read_numbers(log_decay, head, logs);
    for (int64_t t = 0; t < kChunk; ++t) {
      if (chunk.starts_at(starts, t)) logs[t] = -kInfinity;
      entering[t] = total += logs[t];
    }
    for (int64_t col = 0; col < kChunk; col += kLanes) {
      store(entering + col, kLanes, exponential(load(entering + col, kLanes)));
      Vec span{};
      for (int64_t t = col; t < kChunk; ++t) {
        span += before(t, col, splat(logs[t]));
        between(t, col) = before(t + 1, col, exponential(span));
      }
    }
    std::fill_n(across, state_rows, entering[kChunk - 1]);
  }

  // A token's log decay is in every span that covers it, so its gradient is the sum of those spans' terms: each one's
  // factor times the factor's gradient. `state_dots` has the gradient of `across`.
  template <class Between>
  void write_gradient(const Chunk& chunk, const View& dlog_decay, int64_t head, const float* entering_terms,
                      Between between_terms, const float* leaving_terms, const float* state_dots) const {
    const auto dots = [=](int64_t i, int n) OSLO_INLINE { return load(state_dots + i, n); };
    float from_before = across[0] * sum_over(state_rows, dots);
    Vec from_token[kChunk / kLanes];
    std::memcpy(from_token, leaving_terms, sizeof(from_token));
    for (int64_t t = chunk.count - 1; t >= 0; --t) {
      from_before += entering_terms[t];
      Vec total{};
      for (int64_t col = 0; col < t; col += kLanes)
        total += before(t, col, from_token[col / kLanes] += between_terms(t, col));
      chunk.number(dlog_decay, head, t) = from_before + sum(total);
    }
  }
};

}  // namespace oslo::recurrent
