// One thread's way through a call, and the bodies of branches that it meets.
#pragma once

#include "step.h"

namespace oslo::decode {

// With a few rows, each thread does the small work (norms, activations, residual adds) for all, on its own copy, which
// spares a wait. With many, each does it for its own rows.
class Pass {
 public:
  static constexpr int kMostShared = 24;  // more requests than any branch makes
  using SharedMemory = Scratch[kMostShared];

  Pass(Worker& worker, SharedMemory& memory, Channel* channel, const Contexts& contexts, const Call& call)
      : worker(worker),
        call(call),
        channel(channel),
        next_keys(contexts.keys.data()),
        next_states(contexts.states.data()),
        memory_(memory) {}

  bool divides(int64_t rows) const { return rows >= kManyRows && worker.threads() > 1; }

  // Those of so many rows for which this thread does the small work.
  std::pair<int64_t, int64_t> own_part(int64_t rows) const {
    return divides(rows) ? worker.part_of(rows) : std::pair<int64_t, int64_t>{0, rows};
  }

  // Memory that all threads get, and all must ask for. It lasts until `end_branch`.
  Rows shared_rows(int64_t count, int64_t width) {
    const int slot = requests_++;
    const int64_t pitch = round_up(width, kFloatsInLine);
    if (count * pitch > capacities_[slot]) {
      capacities_[slot] = count * pitch;
      if (worker.index() == 0) memory_[slot].get(count * pitch);
      worker.wait();
    }
    return {memory_[slot].get(count * pitch), count, width, pitch};
  }

  // No wait follows a branch, so its result must not be the first memory that the next one writes. That is its input if
  // the rows are divided, and otherwise it writes none before its first product has ended.
  void end_branch() { requests_ = 0; }

  // Rows that this thread can read, each of which fill(row, its place) has written on a thread that owns it.
  template <class Fill>
  Rows by_row(int64_t count, int64_t width, Fill fill) {
    const Rows out = divides(count) ? shared_rows(count, width) : worker.own_rows(count, width);
    for (auto [row, end] = own_part(count); row < end; ++row) fill(row, out[row]);
    if (divides(count)) worker.wait();
    return out;
  }

  // `decode::multiply`, which also gathers the outputs of layers that the tensor ranks divide.
  void multiply(Product* products, size_t count);

  Rows multiply(const Linear* layers, size_t count, Input input) {
    Product product{layers, count, &input};
    multiply(&product, 1);
    return product.out;
  }

  // `rows` are shared, and all threads have finished writing them.
  void sum_over_ranks(Rows rows) {
    worker.alone([&] { channel->all_reduce(rows.data, rows.count * rows.pitch); });
  }

  Worker& worker;
  const Call& call;
  Channel* const channel;
  const KeyContext* next_keys;
  const StateContext* next_states;
  int64_t block = 0;

 private:
  static constexpr int64_t kManyRows = 8;

  SharedMemory& memory_;
  int64_t capacities_[kMostShared] = {};
  int requests_ = 0;
};

// y = the norm of x, over `width` features. `offset` is the place of the first among the norm's weights.
void normalize(const Norm& norm, const float* x, int64_t width, float* y, int64_t offset = 0);

// The same over each `part` neighbouring features. The weights are for one part, or for all.
void normalize_parts(const Norm& norm, const float* x, int64_t width, int64_t part, float* y);

// Each returns shared rows, and on tensor ranks partial sums.
Rows run_body(Pass& pass, const Attention& attention, Input input);
Rows run_body(Pass& pass, const LatentAttention& attention, Input input);
Rows run_body(Pass& pass, const Recurrence& recurrence, Input input);
Rows run_body(Pass& pass, const Mlp& mlp, Input input);
Rows run_mixture(Pass& pass, const Mixture& mixture, Input routed_by, Input input);

inline Rows run_body(Pass& pass, const Mixture& mixture, Input input) {
  return run_mixture(pass, mixture, input, input);
}

}  // namespace oslo::decode
