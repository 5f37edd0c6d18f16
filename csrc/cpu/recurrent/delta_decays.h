// The two kinds of decay in the delta rule. Each gives the factors of a chunk, the decayed products of its queries and
// keys, and the gradients of both.
#pragma once

#include "chunk.h"

namespace oslo::recurrent::delta {

constexpr int64_t kChunk = 32;
using Chunk = ChunkOf<kChunk>;

// Queries and keys, or their gradients: (kChunk, key_dim).
struct QueriesAndKeys {
  Matrix q, k;
};

// At [i][j], the product of token i's query or key with token j's decayed key; or the gradient of that. Scores are
// zero above the diagonal. Overlaps, and all gradients, are undefined there, and overlaps on the diagonal too.
struct Pairs {
  Matrix scores, overlaps;
};

// Each factor times its gradient: (kChunk, key_dim). And for each row of the state, the gradient of `across`.
struct DecayTerms {
  Matrix entering, leaving;
  const float* state_dots;
};

template <class T>
class DecayByHead {
 public:
  DecayByHead(Arena& arena, int64_t key_dim, Products<T>& products)
      : decay_(arena, key_dim),
        products_(products),
        left_(arena, kChunk, std::max(kChunk, key_dim)),
        right_(arena, kChunk, key_dim) {}

  void read(const Chunk& chunk, const View& log_decay, const View& starts, int64_t head) {
    decay_.read(chunk, log_decay, starts, head);
  }

  OSLO_INLINE float entering(int64_t t, int64_t) const { return decay_.entering[t]; }
  OSLO_INLINE float leaving(int64_t t, int64_t) const { return decay_.leaving[t]; }
  const float* across() const { return decay_.across; }

  void multiply(const QueriesAndKeys& x, const Pairs& pairs) {
    const Factor keys = right_.transposed(x.k);
    products_.set(pairs.scores, left_.left(x.q), keys, Triangle::kLowerResult);
    products_.set(pairs.overlaps, left_.left(x.k), keys, Triangle::kLowerResult);
    pairs.scores.each([&](int64_t t, int64_t j) OSLO_INLINE {
      pairs.scores(t, j) = before(t + 1, j, pairs.scores(t, j) * decay_.between(t, j));
      pairs.overlaps(t, j) = before(t, j, pairs.overlaps(t, j) * decay_.between(t, j));
    });
  }

  // Adds to `dx`, and writes the gradient of the log decays.
  void backward(const QueriesAndKeys& x, const Pairs& pairs, const Pairs& dpairs, const DecayTerms& terms,
                const QueriesAndKeys& dx, const Chunk& chunk, const View&, const View& dlog_decay, int64_t head) {
    const auto dscores = [&](int64_t t, int64_t j)
                             OSLO_INLINE { return before(t + 1, j, dpairs.scores(t, j) * decay_.between(t, j)); };
    const auto doverlaps = [&](int64_t t, int64_t j)
                               OSLO_INLINE { return before(t, j, dpairs.overlaps(t, j) * decay_.between(t, j)); };
    const Matrix& square = pairs.scores;
    const Factor keys = right_.by_columns(x.k);
    products_.add(dx.q, left_.left(square, dscores), keys, Triangle::kLowerLeft);
    products_.add(dx.k, left_.left(square, doverlaps), keys, Triangle::kLowerLeft);
    products_.add(dx.k, left_.by_columns(square, doverlaps), keys, Triangle::kUpperLeft);
    products_.add(dx.k, left_.by_columns(square, dscores), right_.by_columns(x.q), Triangle::kUpperLeft);

    float entering_terms[kChunk], leaving_terms[kChunk];
    for (int64_t t = 0; t < kChunk; ++t) {
      entering_terms[t] = sum_along(x.k, [&](int64_t i) OSLO_INLINE { return terms.entering(t, i); });
      leaving_terms[t] = sum_along(x.k, [&](int64_t i) OSLO_INLINE { return terms.leaving(t, i); });
    }
    const auto between_terms = [&](int64_t t, int64_t j) OSLO_INLINE {
      return dpairs.scores(t, j) * pairs.scores(t, j) + dpairs.overlaps(t, j) * pairs.overlaps(t, j);
    };
    decay_.write_gradient(chunk, dlog_decay, head, entering_terms, between_terms, leaving_terms, terms.state_dots);
  }

 private:
  HeadDecay<kChunk> decay_;
  Products<T>& products_;
  const Packer<T> left_, right_;
};

// KDA's. A matrix product would need each key divided by its decay so far, which overflows. So the keys are decayed
// token by token, in fp32, and no factor is ever above 1.
template <class T>
class DecayByChannel {
 public:
  DecayByChannel(Arena& arena, int64_t key_dim, Products<T>&)
      : step_(arena.matrix(kChunk, key_dim)),
        entering_(arena.matrix(kChunk, key_dim)),
        leaving_(arena.matrix(kChunk, key_dim)),
        across_(arena.take(step_.cols)),
        decayed_(arena.take(step_.cols * kLanes)),
        packer_(arena, kChunk, key_dim) {}

  void read(const Chunk& chunk, const View& log_decay, const View& starts, int64_t head) {
    chunk.read<float>(log_decay, head, step_);
    for (int64_t t = 0; t < kChunk; ++t) {
      if (chunk.starts_at(starts, t)) std::fill_n(step_[t], step_.cols, -kInfinity);
    }
    for (int64_t i = 0; i < step_.cols; i += kLanes) {
      Vec total{}, product = splat(1);
      for (int64_t t = 0; t < kChunk; ++t) {
        total += step_(t, i);
        entering_(t, i) = product *= step_(t, i) = exponential(step_(t, i));
      }
      store(across_ + i, kLanes, exponential(total));  // the product's roundings would add up from chunk to chunk
      product = splat(1);
      for (int64_t t = kChunk - 1; t >= 0; product *= step_(t--, i)) leaving_(t, i) = product;
    }
  }

  OSLO_INLINE Vec entering(int64_t t, int64_t i) const { return entering_(t, i); }
  OSLO_INLINE Vec leaving(int64_t t, int64_t i) const { return leaving_(t, i); }
  const float* across() const { return across_; }

  void multiply(const QueriesAndKeys& x, const Pairs& pairs) {
    constexpr int kTokens = 4;
    const Factor keys = packer_.transposed(x.k);
    Vec* decayed = reinterpret_cast<Vec*>(decayed_);  // for each channel, a lane for each token from j on
    pairs.scores.clear();
    for (int64_t j = 0; j < kChunk; j += kLanes) {
      const Bits token = lane_index() + uint32_t(j);
      for (int64_t i = 0; i < step_.cols; ++i) decayed[i] = (Vec)keys.at(j, i);
      for (int64_t first = j; first < kChunk; first += kTokens) {
        Vec scores[kTokens] = {}, overlaps[kTokens] = {};
        for (int64_t i = 0; i < step_.cols; ++i) {
          Vec key = decayed[i];
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t) {
            key = token < uint32_t(first + t) ? key * step_[first + t][i] : key;
            scores[t] += key * x.q[first + t][i];
            overlaps[t] += key * x.k[first + t][i];
          }
          decayed[i] = key;
        }
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t) {
          pairs.scores(first + t, j) = before(first + t + 1, j, scores[t]);
          pairs.overlaps(first + t, j) = overlaps[t];
        }
      }
    }
  }

  // Adds to `dx`, and writes the gradient of the log decays. It overwrites `terms`.
  void backward(const QueriesAndKeys& x, const Pairs&, const Pairs& dpairs, const DecayTerms& terms,
                const QueriesAndKeys& dx, const Chunk& chunk, const View& starts, const View& dlog_decay,
                int64_t head) {
    bool is_first[kChunk];
    for (int64_t t = 0; t < kChunk; ++t) is_first[t] = chunk.starts_at(starts, t);
    for (int64_t i = 0; i < step_.cols; i += kLanes) {
      Vec dkey_as_earlier[kChunk] = {};
      Vec covering{};  // the terms of the spans that begin before token t and end at it or later
      for (int64_t t = chunk.count - 1; t >= 0; --t) {
        const Vec q = x.q(t, i), k = x.k(t, i);
        Vec dq{}, dk{}, decay = step_(t, i);
        for (int64_t j = t - 1; j >= 0; decay *= step_(j--, i)) {
          const float dscore = dpairs.scores[t][j], doverlap = dpairs.overlaps[t][j];
          const Vec key = decay * x.k(j, i);
          dq += dscore * key;
          dk += doverlap * key;
          dkey_as_earlier[j] += decay * (dscore * q + doverlap * k);
        }
        dx.q(t, i) += dq + dpairs.scores[t][t] * k;
        dx.k(t, i) += dk + dpairs.scores[t][t] * q + dkey_as_earlier[t];
        covering = is_first[t] ? Vec{} : covering + terms.entering(t, i) + dq * q + (dk - dkey_as_earlier[t]) * k;
        terms.entering(t, i) = covering;
      }
      Vec to_the_end = load(across_ + i, kLanes) * load(terms.state_dots + i, kLanes);
      for (int64_t t = 0; t < chunk.count; to_the_end += terms.leaving(t++, i)) terms.entering(t, i) += to_the_end;
    }
    chunk.write<float>(dlog_decay, head, terms.entering);
  }

 private:
  const Matrix step_, entering_, leaving_;  // step_ is from the token before
  float *const across_, *const decayed_;
  const Packer<float> packer_;
};

}  // namespace oslo::recurrent::delta
