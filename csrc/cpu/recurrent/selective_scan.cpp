// Mamba-2's scan, a chunk at a time. With the state S as (state_dim, head_dim), and V = dt x:
//
//   out = entering (C S) + (C B' * between) V + D x
//   S = across S + B' (leaving V)
//
// The backward pass first runs through the row again for the state before each chunk, and then back.
#include "chunk.h"

namespace oslo::recurrent {
namespace {

constexpr int64_t kChunk = 64;
using Chunk = ChunkOf<kChunk>;

struct ScanInputs {
  View x, dt, log_decay, b, c, skip, starts, state;
};

struct ScanGradients {
  View out, last_state, x, dt, log_decay, b, c, skip, state;
};

View transposed(View state) {
  std::swap(state.size[2], state.size[3]);
  std::swap(state.stride[2], state.stride[3]);
  state.cols = state.size[3];
  return state;
}

template <class T>
class Scan {
 public:
  Scan(const ScanInputs& inputs, const Part& part) : in_(inputs), part_(part) {}

  void forward(const View& out, const View& last_state) {
    const std::vector<Matrix> states = read_states(in_.state);
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index), next = chunk_at(index + 1);
      const bool has_state = index > 0 || in_.state, leaves_state = index < chunks_ - 1 || last_state;
      read_group(chunk);
      const Factor c = shared_[0].left(c_), b_columns = shared_[1].by_columns(b_);
      products_.set(scores_, c, right_.transposed(b_), Triangle::kLowerResult);
      for (int64_t head = part_.first_head; head < part_.end_head; ++head) {
        const Matrix& state = states[head - part_.first_head];
        products_.upcoming.clear();
        prefetch(next, head, {&in_.x, &out}, {&in_.b, &in_.c});
        read_head(chunk, head);
        products_.set(result_, c, has_state ? right_.by_columns(state) : Factor{});
        products_.scale_and_add(result_, decay_.entering, left_.left(scores_, weights()),
                                right_.by_columns(x_, values()), Triangle::kLowerLeft);
        const float skip = skip_of(head);
        chunk.write<T>(out, head, [=](int64_t t, int64_t i) OSLO_INLINE { return result_(t, i) + skip * x_(t, i); });
        if (leaves_state) advance(state, b_columns);
      }
    }
    write_states(states, last_state);
  }

  void backward(const ScanGradients& d) {
    const std::vector<Factor> history = states_before_chunks();
    const std::vector<Matrix> dstates = read_states(d.last_state);
    const Matrix db = like(b_), dc = like(b_), dc_of_head = like(b_), dout = like(x_);
    const Matrix dscores = like(scores_), dweights = like(scores_);
    float* state_dots = arena_.take(b_.cols);
    alignas(64) float entering_terms[kChunk], leaving_terms[kChunk];
    for (int64_t head = part_.first_head; head < part_.end_head; ++head) d.skip.row<float>(part_.batch)[head] = 0;

    for (int64_t index = chunks_ - 1; index >= 0; --index) {
      const Chunk chunk = chunk_at(index), next = chunk_at(index - 1);
      const bool has_state = index > 0 || in_.state, leaves_state = index < chunks_ - 1 || d.last_state;
      read_group(chunk);
      const Factor b = shared_[0].left(b_), c_columns = shared_[1].by_columns(c_);
      products_.set(scores_, left_.left(c_), right_.transposed(b_), Triangle::kLowerResult);
      db.clear(), dc.clear(), dscores.clear();
      for (int64_t head = part_.first_head; head < part_.end_head; ++head) {
        const Factor& state = history[index * heads_ + head - part_.first_head];
        const Matrix &dstate = dstates[head - part_.first_head], &dvalues = result_;
        products_.upcoming.clear();
        state.prefetch(products_.upcoming);
        prefetch(next, head, {&in_.x, &d.out}, {&in_.b, &in_.c});
        read_head(chunk, head);
        chunk.read<T>(d.out, head, dout);

        // Through the state after the chunk.
        products_.set(dvalues, b, leaves_state ? right_.by_columns(dstate) : Factor{});
        for (int64_t t = 0; t < kChunk; ++t) {
          const auto term = [&](int64_t i) OSLO_INLINE { return dvalues(t, i) * x_(t, i); };
          leaving_terms[t] = decay_.leaving[t] * dt_[t] * sum_along(x_, term);
        }
        const Factor dstate_transposed = leaves_state ? right_.transposed(dstate) : Factor{};
        products_.add(db, left_.left(x_, leaving_values()), dstate_transposed);
        dot_rows<T>(state, dstate_transposed, b_.cols, state_dots);

        // Through the state before it.
        const Factor dout_rows = left_.left(dout);
        products_.set(dc_of_head, dout_rows, state);
        for (int64_t t = 0; t < kChunk; ++t) {
          const float entering = decay_.entering[t];
          entering_terms[t] = entering * sum_along(c_, [&](int64_t i) OSLO_INLINE {
                                dc(t, i) += entering * dc_of_head(t, i);
                                return dc_of_head(t, i) * c_(t, i);
                              });
        }
        const auto entering_dout = [&](int64_t t, int64_t i) OSLO_INLINE { return dout(t, i) * decay_.entering[t]; };
        if (has_state)
          products_.scale_and_add(dstate, decay_.across, c_columns, right_.by_columns(dout, entering_dout));

        // Within it.
        products_.set(dweights, dout_rows, right_.transposed(x_), Triangle::kLowerResult);
        dweights.each([&](int64_t t, int64_t j) OSLO_INLINE {
          dweights(t, j) = before(t + 1, j, dweights(t, j) * load(dt_ + j, kLanes) * decay_.between(t, j));
          dscores(t, j) += dweights(t, j);
        });
        products_.scale_and_add(dvalues, decay_.leaving, left_.by_columns(scores_, weights()), right_.by_columns(dout),
                                Triangle::kUpperLeft);

        const auto between_terms = [&](int64_t t, int64_t j) OSLO_INLINE { return dweights(t, j) * scores_(t, j); };
        decay_.write_gradient(chunk, d.log_decay, head, entering_terms, between_terms, leaving_terms, state_dots);
        write_head_gradients(chunk, head, dout, dvalues, d);
      }
      products_.add(dc, left_.left(dscores), right_.by_columns(b_), Triangle::kLowerLeft);
      products_.add(db, left_.by_columns(dscores), c_columns, Triangle::kUpperLeft);
      chunk.write<T>(d.b, part_.index, db);
      chunk.write<T>(d.c, part_.index, dc);
    }
    write_states(dstates, d.state);
  }

 private:
  Chunk chunk_at(int64_t index) const { return {part_.batch, index, in_.x.size[1]}; }
  Matrix like(const Matrix& other) { return arena_.matrix(other.rows, other.cols); }
  float skip_of(int64_t head) const { return in_.skip ? in_.skip.row<float>(0)[head] : 0; }

  auto values() const {
    return [this](int64_t t, int64_t i) OSLO_INLINE { return x_(t, i) * dt_[t]; };
  }

  auto leaving_values() const {
    return [this](int64_t t, int64_t i) OSLO_INLINE { return x_(t, i) * (dt_[t] * decay_.leaving[t]); };
  }

  auto weights() const {
    return [this](int64_t t, int64_t j) OSLO_INLINE { return before(t + 1, j, scores_(t, j) * decay_.between(t, j)); };
  }

  std::vector<Matrix> read_states(const View& view) {
    std::vector<Matrix> states;
    for (int64_t head = part_.first_head; head < part_.end_head; ++head)
      states.push_back(read_state(arena_, in_.b.cols, in_.x.cols, transposed(view), part_.batch, head));
    return states;
  }

  void write_states(const std::vector<Matrix>& states, const View& view) const {
    for (int64_t i = 0; i < heads_; ++i) write_state(states[i], transposed(view), part_.batch, part_.first_head + i);
  }

  void prefetch(const Chunk& chunk, int64_t head, std::initializer_list<const View*> of_head,
                std::initializer_list<const View*> of_group) {
    for (const View* view : of_head) chunk.prefetch<T>(*view, head, products_.upcoming);
    for (const View* view : {&in_.dt, &in_.log_decay}) chunk.prefetch<float>(*view, head, products_.upcoming);
    if (head != part_.first_head) return;
    for (const View* view : of_group) chunk.prefetch<T>(*view, part_.group, products_.upcoming);
  }

  void read_group(const Chunk& chunk) {
    chunk.read<T>(in_.b, part_.group, b_);
    chunk.read<T>(in_.c, part_.group, c_);
  }

  void read_head(const Chunk& chunk, int64_t head) {
    chunk.read<T>(in_.x, head, x_);
    chunk.read_numbers(in_.dt, head, dt_);
    decay_.read(chunk, in_.log_decay, in_.starts, head);
  }

  void advance(const Matrix& state, const Factor& b_columns) {
    products_.scale_and_add(state, decay_.across, b_columns, right_.by_columns(x_, leaving_values()));
  }

  // Transposed, by chunk and then by head.
  std::vector<Factor> states_before_chunks() {
    const std::vector<Matrix> states = read_states(in_.state);
    std::vector<Factor> history;
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index), next = chunk_at(index + 1);
      chunk.read<T>(in_.b, part_.group, b_);
      const Factor b_columns = shared_[1].by_columns(b_);
      for (int64_t head = part_.first_head; head < part_.end_head; ++head) {
        const Matrix& state = states[head - part_.first_head];
        const bool has_state = index > 0 || in_.state;
        history.push_back(has_state ? Packer<T>(arena_, state.rows, state.cols).transposed(state) : Factor{});
        if (index == chunks_ - 1) continue;
        products_.upcoming.clear();
        prefetch(next, head, {&in_.x}, {&in_.b});
        read_head(chunk, head);
        advance(state, b_columns);
      }
    }
    return history;
  }

  void write_head_gradients(const Chunk& chunk, int64_t head, Matrix dout, Matrix dvalues,
                            const ScanGradients& d) const {
    Vec dskip{};
    for (int64_t t = 0; t < chunk.count; ++t) {
      chunk.number(d.dt, head, t) = sum_along(x_, [&](int64_t i) OSLO_INLINE {
        dskip += dout(t, i) * x_(t, i);
        return dvalues(t, i) * x_(t, i);
      });
    }
    d.skip.row<float>(part_.batch)[head] += sum(dskip);
    const float skip = skip_of(head);
    chunk.write<T>(d.x, head,
                   [=](int64_t t, int64_t i) OSLO_INLINE { return dvalues(t, i) * dt_[t] + dout(t, i) * skip; });
  }

  const ScanInputs& in_;
  const Part part_;
  const int64_t heads_ = part_.end_head - part_.first_head, chunks_ = ceil_div(in_.x.size[1], kChunk);
  const int64_t widest_ = std::max({kChunk, in_.x.cols, in_.b.cols});
  Arena arena_;
  Products<T> products_;
  const Packer<T> left_{arena_, kChunk, widest_}, right_{arena_, widest_, widest_};
  const Packer<T> shared_[2] = {{arena_, kChunk, widest_}, {arena_, kChunk, widest_}};  // by the part's heads
  const Matrix b_ = arena_.matrix(kChunk, in_.b.cols), c_ = like(b_);
  const Matrix x_ = arena_.matrix(kChunk, in_.x.cols), result_ = like(x_);
  const Matrix scores_ = arena_.matrix(kChunk, kChunk);  // C B'
  HeadDecay<kChunk> decay_{arena_, in_.b.cols};
  alignas(64) float dt_[kChunk];
};

// In decoding, a chunk would be almost all padding.
template <class T>
void scan_one_token(const ScanInputs& in, const Part& part, const View& out, const View& last_state) {
  const int64_t batch = part.batch, width = in.b.cols;
  const T *b = in.b.at<T>(batch, 0, part.group), *c = in.c.at<T>(batch, 0, part.group);
  const bool remembers = in.state && !is_start(in.starts, batch, 0);
  for (int64_t head = part.first_head; head < part.end_head; ++head) {
    const float dt = *in.dt.at<float>(batch, 0, head), skip = in.skip ? in.skip.row<float>(0)[head] : 0;
    const Vec decay = exponential(splat(*in.log_decay.at<float>(batch, 0, head)));
    for_vectors(in.x.cols, [&](int64_t first, int count) {
      const Vec x = load(in.x.at<T>(batch, 0, head) + first, count);
      alignas(64) float read[kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        const float* old = remembers ? in.state.at<float>(batch, head, first + lane) : nullptr;
        float* row = last_state.at<float>(batch, head, first + lane);
        const float value = dt * x[lane];
        read[lane] = sum_over(width, [=](int64_t i, int n) OSLO_INLINE {
          const Vec state = (old ? decay * load(old + i, n) : Vec{}) + value * load(b + i, n);
          store(row + i, n, state);
          return state * load(c + i, n);
        });
      }
      store(out.at<T>(batch, 0, head) + first, count, load(read, kLanes) + skip * x);
    });
  }
}

}  // namespace

void selective_scan_forward(View x, View dt, View log_decay, View b, View c, View skip, View starts, View state,
                            View out, View last_state, int parts) {
  const ScanInputs inputs{x, dt, log_decay, b, c, skip, starts, state};
  for_parts(x, b, parts, [&](const Part& part, auto type) {
    using T = decltype(type);
    if (x.size[1] == 1 && last_state) return scan_one_token<T>(inputs, part, out, last_state);
    Scan<T>(inputs, part).forward(out, last_state);
  });
}

void selective_scan_backward(View dout, View dlast_state, View x, View dt, View log_decay, View b, View c, View skip,
                             View starts, View state, View dx, View ddt, View dlog_decay, View db, View dc, View dskip,
                             View dstate, int parts) {
  const ScanInputs inputs{x, dt, log_decay, b, c, skip, starts, state};
  const ScanGradients gradients{dout, dlast_state, dx, ddt, dlog_decay, db, dc, dskip, dstate};
  for_parts(x, b, parts, [&](const Part& part, auto type) { Scan<decltype(type)>(inputs, part).backward(gradients); });
}

}  // namespace oslo::recurrent
