// The gated delta rule, a chunk at a time. With the state S as (key_dim, value_dim), a token writes U = beta E:
//
//   E = V - (entering K) S - overlaps U, which is solved row by row
//   out = (entering Q) S + scores U
//   S = across S + (leaving K)' U
//
// The backward pass first runs through the row again for each chunk's S, E, scores and overlaps, and then back.
#include <cmath>

#include "delta_decays.h"

namespace oslo::recurrent {
namespace {

using namespace delta;

constexpr float kEps = 1e-6f;  // of the L2 norm

struct DeltaInputs {
  View q, k, v, log_decay, beta, starts, state;
};

struct DeltaGradients {
  View out, last_state, q, k, v, log_decay, beta, state;
};

// Row by row, takes overlaps times `updates` from `errors`, and sets `updates` to beta times what is left. The gradient
// is the same with the overlaps transposed, from the last row to the first.
template <bool kIsTransposed>
void substitute(Matrix overlaps, const float* beta, Matrix errors, Matrix updates) {
  const auto token = [](int64_t step) OSLO_INLINE { return kIsTransposed ? kChunk - 1 - step : step; };
  const auto overlap = [=](int64_t step, int64_t earlier) OSLO_INLINE {
    return kIsTransposed ? overlaps[token(earlier)][token(step)] : overlaps[step][earlier];
  };
  for (int64_t first = 0; first < kChunk; first += kRows) {
    for (int64_t col = 0; col < errors.cols; col += kCols) {
      Vec tile[kRows][2];
      const auto subtract = [&](int64_t earlier, int from) OSLO_INLINE {
        const Vec update[2] = {updates(token(earlier), col), updates(token(earlier), col + kLanes)};
#pragma GCC unroll 16
        for (int i = 2 * from; i < 2 * kRows; ++i)
          tile[i / 2][i % 2] -= overlap(first + i / 2, earlier) * update[i % 2];
      };
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i) tile[i / 2][i % 2] = errors(token(first + i / 2), col + i % 2 * kLanes);
      for (int64_t earlier = 0; earlier < first; ++earlier) subtract(earlier, 0);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const int64_t t = token(first + i);
        const float rate = beta[t];
        errors(t, col) = tile[i][0], errors(t, col + kLanes) = tile[i][1];
        updates(t, col) = rate * tile[i][0], updates(t, col + kLanes) = rate * tile[i][1];
        subtract(first + i, i + 1);
      }
    }
  }
}

// Scales each row to the given length, and keeps the factors.
void normalize(Matrix x, float length, float* factors) {
  for (int64_t t = 0; t < kChunk; ++t)
    factors[t] = sum_along(x, [&](int64_t i) OSLO_INLINE { return x(t, i) * x(t, i); });
  for (int64_t t = 0; t < kChunk; ++t) factors[t] = length / std::sqrt(factors[t] + kEps);
  x.each([&](int64_t t, int64_t i) OSLO_INLINE { x(t, i) *= factors[t]; });
}

template <class T, class Decay>
class DeltaRule {
 public:
  DeltaRule(const DeltaInputs& inputs, const Part& part) : in_(inputs), part_(part) {}

  void forward(const View& out, const View& last_state) {
    const std::vector<Matrix> states = read_states(in_.state);
    const Matrix errors = like(updates_), result = like(updates_);
    const Pairs pairs = new_pairs();
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index);
      read_group(chunk);
      for (int64_t head = part_.first_head; head < part_.end_head; ++head) {
        const Matrix& state = states[head - part_.first_head];
        prefetch(chunk_at(index + 1), head, {&in_.v, &out});
        const Factor state_columns = solve(chunk, head, state, pairs, errors);
        products_.set(result, left_.left(x_.q, entering(x_.q)), state_columns);
        const Factor updates = right_.by_columns(updates_);
        products_.add(result, left_.left(pairs.scores), updates, Triangle::kLowerLeft);
        chunk.write<T>(out, head, result);
        advance(state, updates);
      }
    }
    write_states(states, last_state);
  }

  void backward(const DeltaGradients& d) {
    const std::vector<Solved> history = solve_all_chunks();
    const std::vector<Matrix> dstates = read_states(d.last_state);
    const Matrix dout = like(updates_), dupdates = like(updates_), derrors = like(updates_);
    const Matrix dq_entering = like(x_.k), dk_entering = like(x_.k), dk_leaving = like(x_.k);
    const QueriesAndKeys dx{like(x_.q), like(x_.k)};
    const Pairs dpairs = new_pairs();
    float* state_dots = arena_.take(x_.k.cols);

    for (int64_t index = chunks_ - 1; index >= 0; --index) {
      const Chunk chunk = chunk_at(index);
      read_group(chunk);
      dx.q.clear(), dx.k.clear();
      for (int64_t head = part_.first_head; head < part_.end_head; ++head) {
        const Solved& solved = history[index * heads_ + head - part_.first_head];
        const Matrix& dstate = dstates[head - part_.first_head];
        prefetch(chunk_at(index - 1), head, {&d.out, &d.v});
        if (index > 0) (&solved - heads_)->prefetch(products_.upcoming);
        if (head == part_.first_head) {
          chunk.prefetch<T>(d.q, part_.index, products_.upcoming);
          chunk.prefetch<T>(d.k, part_.index, products_.upcoming);
        }
        read_head(chunk, head);
        chunk.read<T>(d.out, head, dout);

        // Back to the values.
        products_.set(dupdates, left_.left(x_.k, leaving(x_.k)), right_.by_columns(dstate));
        const Factor dout_columns = spare_.by_columns(dout);
        products_.add(dupdates, left_.by_columns(solved.pairs.scores), dout_columns, Triangle::kUpperLeft);
        substitute<true>(solved.pairs.overlaps, beta_, dupdates, derrors);
        chunk.write<T>(d.v, head, derrors);
        for (int64_t t = 0; t < kChunk; ++t) {
          const float dbeta = sum_along(updates_, [&](int64_t i) OSLO_INLINE {
            updates_(t, i) = beta_[t] * solved.errors(t, i);
            return dupdates(t, i) * solved.errors(t, i);
          });
          if (t < chunk.count) chunk.number(d.beta, head, t) = dbeta;
        }

        // To the state before the chunk, once the gradient of the one after it has served.
        const Factor dstate_transposed = right_.transposed(dstate);
        products_.set(dk_leaving, left_.left(updates_), dstate_transposed);
        dot_rows<T>(solved.state, dstate_transposed, x_.k.cols, state_dots);
        const auto negated = [&](int64_t t, int64_t i) OSLO_INLINE { return -derrors(t, i); };
        products_.scale_and_add(dstate, decay_.across(), left_.by_columns(x_.q, entering(x_.q)), dout_columns);
        products_.add(dstate, left_.by_columns(x_.k, entering(x_.k)), spare_.by_columns(derrors, negated));

        // To the queries, keys and decays.
        const Factor updates = spare_.transposed(updates_), dout_rows = left_.left(dout);
        products_.set(dpairs.scores, dout_rows, updates, Triangle::kLowerResult);
        products_.set(dq_entering, dout_rows, solved.state);
        const Factor derror_rows = left_.left(derrors, negated);
        products_.set(dpairs.overlaps, derror_rows, updates, Triangle::kLowerResult);
        products_.set(dk_entering, derror_rows, solved.state);
        const DecayTerms terms{dk_entering, dk_leaving, state_dots};  // which take those gradients' places
        x_.k.each([&](int64_t t, int64_t i) OSLO_INLINE {
          const Vec dq = dq_entering(t, i) * decay_.entering(t, i), dk = dk_entering(t, i) * decay_.entering(t, i);
          const Vec dk_later = dk_leaving(t, i) * decay_.leaving(t, i), q = x_.q(t, i), k = x_.k(t, i);
          dx.q(t, i) += dq;
          dx.k(t, i) += dk + dk_later;
          terms.entering(t, i) = dq * q + dk * k;
          terms.leaving(t, i) = dk_later * k;
        });
        decay_.backward(x_, solved.pairs, dpairs, terms, dx, chunk, in_.starts, d.log_decay, head);
      }
      write_through_norm(chunk, d.q, dx.q, x_.q, query_length_, query_factors_);
      write_through_norm(chunk, d.k, dx.k, x_.k, 1, key_factors_);
    }
    write_states(dstates, d.state);
  }

 private:
  struct Solved {
    Factor state;  // before the chunk, transposed
    Pairs pairs;
    Matrix errors;

    void prefetch(Prefetcher& prefetcher) const {
      state.prefetch(prefetcher);
      for (const Matrix& m : {pairs.scores, pairs.overlaps, errors})
        prefetcher.add(m.data, m.rows, 4 * m.cols, 4 * m.pitch);
    }
  };

  Chunk chunk_at(int64_t index) const { return {part_.batch, index, in_.v.size[1]}; }
  Matrix like(const Matrix& other) { return arena_.matrix(other.rows, other.cols); }
  Pairs new_pairs() { return {arena_.matrix(kChunk, kChunk), arena_.matrix(kChunk, kChunk)}; }

  auto entering(Matrix x) const {
    return [this, x](int64_t t, int64_t i) OSLO_INLINE { return x(t, i) * decay_.entering(t, i); };
  }

  auto leaving(Matrix x) const {
    return [this, x](int64_t t, int64_t i) OSLO_INLINE { return x(t, i) * decay_.leaving(t, i); };
  }

  std::vector<Matrix> read_states(const View& view) {
    std::vector<Matrix> states;
    for (int64_t head = part_.first_head; head < part_.end_head; ++head)
      states.push_back(read_state(arena_, in_.k.cols, in_.v.cols, view, part_.batch, head));
    return states;
  }

  void write_states(const std::vector<Matrix>& states, const View& view) const {
    for (int64_t i = 0; i < heads_; ++i) write_state(states[i], view, part_.batch, part_.first_head + i);
  }

  void prefetch(const Chunk& chunk, int64_t head, std::initializer_list<const View*> of_head) {
    products_.upcoming.clear();
    for (const View* view : of_head) chunk.prefetch<T>(*view, head, products_.upcoming);
    chunk.prefetch<float>(in_.log_decay, head, products_.upcoming);
    chunk.prefetch<float>(in_.beta, head, products_.upcoming);
    if (head != part_.first_head) return;
    for (const View* view : {&in_.q, &in_.k}) chunk.prefetch<T>(*view, part_.group, products_.upcoming);
  }

  void read_group(const Chunk& chunk) {
    chunk.read<T>(in_.q, part_.group, x_.q);
    normalize(x_.q, query_length_, query_factors_);
    chunk.read<T>(in_.k, part_.group, x_.k);
    normalize(x_.k, 1, key_factors_);
  }

  void read_head(const Chunk& chunk, int64_t head) {
    chunk.read_numbers(in_.beta, head, beta_);
    decay_.read(chunk, in_.log_decay, in_.starts, head);
  }

  // Sets `pairs`, `errors` and the updates. Returns the state, as packed in `right_`.
  Factor solve(const Chunk& chunk, int64_t head, const Matrix& state, const Pairs& pairs, const Matrix& errors) {
    read_head(chunk, head);
    decay_.multiply(x_, pairs);
    const Factor state_columns = right_.by_columns(state);
    const auto negated = [keys = entering(x_.k)](int64_t t, int64_t i) OSLO_INLINE { return -keys(t, i); };
    chunk.read<T>(in_.v, head, errors);
    products_.add(errors, left_.left(x_.k, negated), state_columns);
    substitute<false>(pairs.overlaps, beta_, errors, updates_);
    return state_columns;
  }

  void advance(const Matrix& state, const Factor& updates) {
    products_.scale_and_add(state, decay_.across(), left_.by_columns(x_.k, leaving(x_.k)), updates);
  }

  // By chunk and then by head.
  std::vector<Solved> solve_all_chunks() {
    const std::vector<Matrix> states = read_states(in_.state);
    std::vector<Solved> history;
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index);
      read_group(chunk);
      for (int64_t head = part_.first_head; head < part_.end_head; ++head) {
        const Matrix& state = states[head - part_.first_head];
        prefetch(chunk_at(index + 1), head, {&in_.v});
        history.push_back({Packer<T>(arena_, state.rows, state.cols).transposed(state), new_pairs(), like(updates_)});
        solve(chunk, head, state, history.back().pairs, history.back().errors);
        advance(state, right_.by_columns(updates_));
      }
    }
    return history;
  }

  // From the gradient of `x`, which `normalize` made.
  void write_through_norm(const Chunk& chunk, const View& view, Matrix dx, Matrix x, float length,
                          const float* factors) const {
    float along[kChunk];
    for (int64_t t = 0; t < kChunk; ++t)
      along[t] = sum_along(x, [&](int64_t i) OSLO_INLINE { return dx(t, i) * x(t, i); }) / (length * length);
    chunk.write<T>(view, part_.index, [=, &along](int64_t t, int64_t i) OSLO_INLINE {
      return (dx(t, i) - along[t] * x(t, i)) * factors[t];
    });
  }

  const DeltaInputs& in_;
  const Part part_;
  const int64_t heads_ = part_.end_head - part_.first_head, chunks_ = ceil_div(in_.v.size[1], kChunk);
  const int64_t widest_ = std::max({kChunk, in_.k.cols, in_.v.cols});
  const float query_length_ = 1 / std::sqrt(float(in_.k.cols));
  Arena arena_;
  Products<T> products_;
  const Packer<T> left_{arena_, kChunk, widest_}, right_{arena_, widest_, widest_}, spare_{arena_, kChunk, widest_};
  const QueriesAndKeys x_{arena_.matrix(kChunk, in_.k.cols), arena_.matrix(kChunk, in_.k.cols)};
  const Matrix updates_ = arena_.matrix(kChunk, in_.v.cols);
  Decay decay_{arena_, in_.k.cols, products_};
  float beta_[kChunk], query_factors_[kChunk], key_factors_[kChunk];
};

// In decoding, a chunk would be almost all padding.
template <class T>
void write_one_token(const DeltaInputs& in, const Part& part, const View& out, const View& last_state) {
  const int64_t batch = part.batch, key_dim = in.k.cols, width = in.v.cols;
  Arena arena;
  const auto unit = [&](const View& view, float length) {
    const T* source = view.at<T>(batch, 0, part.group);
    const auto square = [=](int64_t i, int n) OSLO_INLINE { return load(source + i, n) * load(source + i, n); };
    const float factor = length / std::sqrt(sum_over(key_dim, square) + kEps);
    float* result = arena.take(key_dim);
    for_vectors(key_dim, [=](int64_t i, int n) OSLO_INLINE { store(result + i, n, load(source + i, n) * factor); });
    return result;
  };
  const float *q = unit(in.q, 1 / std::sqrt(float(key_dim))), *k = unit(in.k, 1);
  float* decay = arena.take(key_dim);
  const bool remembers = in.state && !is_start(in.starts, batch, 0);
  for (int64_t head = part.first_head; head < part.end_head; ++head) {
    const float *logs = in.log_decay.at<float>(batch, 0, head), beta = *in.beta.at<float>(batch, 0, head);
    for_vectors(key_dim, [&](int64_t i, int n) OSLO_INLINE {
      store(decay + i, n, exponential(in.log_decay.cols == 1 ? splat(*logs) : load(logs + i, n)));
    });
    const float* old = remembers ? in.state.at<float>(batch, head, 0) : nullptr;
    float* state = last_state.at<float>(batch, head, 0);
    for_vectors(width, [=](int64_t i, int n) OSLO_INLINE {
      const auto decayed = [=](int64_t row)
                               OSLO_INLINE { return old ? decay[row] * load(old + row * width + i, n) : Vec{}; };
      Vec known{}, result{};
      for (int64_t row = 0; row < key_dim; ++row) known += k[row] * decayed(row);
      const Vec update = beta * (load(in.v.at<T>(batch, 0, head) + i, n) - known);
      for (int64_t row = 0; row < key_dim; ++row) {
        const Vec value = decayed(row) + k[row] * update;
        store(state + row * width + i, n, value);
        result += q[row] * value;
      }
      store(out.at<T>(batch, 0, head) + i, n, result);
    });
  }
}

template <class T, class Body>
void with_rule(const DeltaInputs& inputs, const Part& part, Body body) {
  if (inputs.log_decay.cols == 1) return body(DeltaRule<T, DecayByHead<T>>(inputs, part));
  body(DeltaRule<T, DecayByChannel<T>>(inputs, part));
}

}  // namespace

void delta_rule_forward(View q, View k, View v, View log_decay, View beta, View starts, View state, View out,
                        View last_state, int parts) {
  const DeltaInputs inputs{q, k, v, log_decay, beta, starts, state};
  for_parts(v, k, parts, [&](const Part& part, auto type) {
    using T = decltype(type);
    if (v.size[1] == 1 && last_state) return write_one_token<T>(inputs, part, out, last_state);
    with_rule<T>(inputs, part, [&](auto&& rule) { rule.forward(out, last_state); });
  });
}

void delta_rule_backward(View dout, View dlast_state, View q, View k, View v, View log_decay, View beta, View starts,
                         View state, View dq, View dk, View dv, View dlog_decay, View dbeta, View dstate, int parts) {
  const DeltaInputs inputs{q, k, v, log_decay, beta, starts, state};
  const DeltaGradients gradients{dout, dlast_state, dq, dk, dv, dlog_decay, dbeta, dstate};
  for_parts(v, k, parts, [&](const Part& part, auto type) {
    with_rule<decltype(type)>(inputs, part, [&](auto&& rule) { rule.backward(gradients); });
  });
}

}  // namespace oslo::recurrent
