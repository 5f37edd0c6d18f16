#include "step.h"

#include <cmath>

#include "../matvec.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

OSLO_FUNCTION Vec rounded_to(Dtype dtype, Vec v) {
  return dtype == Dtype::kFloat32 ? v : (Vec)(widen(to_bfloat16(v)) << 16);
}

// In the thread's own memory, which is `x` itself if there is no norm.
Rows normalized(Worker& worker, const std::optional<Norm>& norm, Rows x) {
  if (!norm) return x;
  const Rows y = worker.own_rows(x.count, x.width);
  for (int64_t row = 0; row < x.count; ++row) normalize(*norm, x[row], x.width, y[row]);
  return y;
}

// Adds a branch's result to the residual stream.
void join(Worker& worker, const Residual& residual, Channel* channel, Rows body, Rows stream) {
  if (residual.is_partial) worker.alone([&] { channel->all_reduce(body.data, body.count * body.pitch); });
  const Rows branch = normalized(worker, residual.norm_after, body);
  for (int64_t row = 0; row < stream.count; ++row) {
    for_vectors(stream.width, [&](int64_t i, int n) OSLO_INLINE {
      add_to(stream[row], i, n, load(branch[row] + i, n) * residual.multiplier);
    });
    if (residual.norm_of_sum) normalize(*residual.norm_of_sum, stream[row], stream.width, stream[row]);
  }
}

void run_block(Worker& worker, const Block& block, Channel* channel, const Context& context, const Call& call,
               Rows stream) {
  const size_t mark = worker.mark();
  const int64_t* adapters = call.adapters.row<int64_t>(0);
  Rows second_input = stream;
  if (block.is_parallel) {
    second_input = worker.own_rows(stream.count, stream.width);
    std::copy_n(stream.data, stream.count * stream.pitch, second_input.data);
  }
  const Rows before_attention = normalized(worker, block.around_attention.norm_before, stream);
  const Rows attended = attend(worker, block.attention, context, call, {before_attention, adapters});
  join(worker, block.around_attention, channel, attended, stream);
  const Rows before_mlp = normalized(worker, block.around_feed_forward.norm_before, second_input);
  const Rows fed = feed_forward(worker, block.feed_forward, {before_mlp, adapters});
  join(worker, block.around_feed_forward, channel, fed, stream);

  // Between blocks the stream has the model's dtype, so that blocks give the same in one call as in one call each.
  for (int64_t row = 0; row < stream.count; ++row) {
    for_vectors(stream.width, [&](int64_t i, int n) OSLO_INLINE {
      store(stream[row] + i, n, rounded_to(call.x.dtype, load(stream[row] + i, n)));
    });
  }
  worker.release(mark);
}

void write_rows(const Worker& worker, Rows rows, const View& out) {
  const auto own = worker.part_of(rows.width, kFloatsInLine);
  with_type(out, [&](auto type) {
    for (int64_t row = 0; own.first < own.second && row < rows.count; ++row)
      convert(rows[row] + own.first, own.second - own.first, out.row<decltype(type)>(row) + own.first);
  });
}

// The first of a row's largest logits. As in torch.argmax, NaN is the largest.
struct Winner {
  float logit = -kInfinity;
  int32_t token = -1;

  // Others must be offered in the order of their tokens.
  void meet(Winner other) {
    if (other.token >= 0 && (token < 0 || other.logit > logit || (std::isnan(other.logit) && !std::isnan(logit))))
      *this = other;
  }
};

// Finishes the logits of a part of a row in place. Returns its winner, counted from the part's start.
Winner finish_logits(const Head& head, Dtype dtype, float* logits, int64_t count) {
  Vec tops = splat(-kInfinity);
  Bits is_nan{};
  for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
    const Vec v = rounded_to(dtype, capped(load(logits + i, n) * head.scale, head.softcap).value);
    tops = larger(first(n, v, -kInfinity), tops);
    is_nan |= (Bits)(v != v);
    store(logits + i, n, v);
  });
  const bool has_nan = sum(is_nan != 0 ? splat(1) : Vec{}) > 0;
  const float* found = has_nan ? std::find_if(logits, logits + count, [](float logit) { return std::isnan(logit); })
                               : std::find(logits, logits + count, largest(tops));
  return {*found, int32_t(found - logits)};
}

void run_head(Worker& worker, const Head& head, Channel* channel, const Call& call, Rows stream,
              const Outputs& outputs) {
  const Input input{normalized(worker, head.norm, stream), call.adapters.row<int64_t>(0)};
  const Rows logits = multiply(worker, &head.layer, 1, input);
  const int64_t rows = logits.count;
  Winner* by_thread =
      reinterpret_cast<Winner*>(worker.shared(worker.threads() * rows * sizeof(Winner) / sizeof(float)));
  const auto [begin, end] = worker.part_of(logits.width, kFloatsInLine);
  for (int64_t row = 0; row < rows; ++row) {
    Winner winner;
    if (begin < end) {
      winner = finish_logits(head, call.x.dtype, logits[row] + begin, end - begin);
      winner.token += head.first_token + begin;
    }
    by_thread[worker.index() * rows + row] = winner;
  }
  if (outputs.logits) write_rows(worker, logits, outputs.logits);
  if (!outputs.tokens) return;

  worker.wait();
  worker.alone([&] {
    const auto best_of = [&](const Winner* candidates, int groups) {
      std::vector<Winner> best(rows);
      for (int64_t i = 0; i < groups * rows; ++i) best[i % rows].meet(candidates[i]);
      return best;
    };
    std::vector<Winner> winners = best_of(by_thread, worker.threads());
    if (head.is_partial) {
      std::vector<Winner> by_rank(channel->ranks() * rows);
      channel->all_gather(winners.data(), rows * sizeof(Winner), by_rank.data());
      winners = best_of(by_rank.data(), channel->ranks());
    }
    for (int64_t row = 0; row < rows; ++row) outputs.tokens.row<int64_t>(0)[row] = winners[row].token;
  });
}

}  // namespace

void normalize(const Norm& norm, const float* x, int64_t width, float* y, int64_t offset) {
  const auto value = [&](int64_t i, int n) OSLO_INLINE { return load(x + i, n); };
  const float mean = norm.is_centered ? sum_over(width, value) / width : 0;
  const float squares = sum_over(width, [&](int64_t i, int n) OSLO_INLINE {
    const Vec deviation = first(n, load(x + i, n) - mean);
    return deviation * deviation;
  });
  const float factor = 1 / std::sqrt(squares / width + norm.eps), added_gain = norm.adds_one;
  for_vectors(width, [&](int64_t i, int n) OSLO_INLINE {
    Vec v = (load(x + i, n) - mean) * factor;
    if (norm.weight) v *= load_parameter(norm.weight, offset + i, n) + added_gain;
    store(y + i, n, norm.bias ? v + load_parameter(norm.bias, offset + i, n) : v);
  });
}

void run(const std::vector<Block>& blocks, const Head* head, Channel* channel, const std::vector<Context>& contexts,
         const Call& call, const Outputs& outputs) {
  const int64_t rows = call.x.rows, hidden_size = call.x.cols;
  Worker::run(threads_for(hidden_size, rows * hidden_size * hidden_size) > 1, [&](Worker& worker) {
    const Rows stream = worker.own_rows(rows, hidden_size);
    with_type(call.x, [&](auto type) {
      for (int64_t row = 0; row < rows; ++row) convert(call.x.row<decltype(type)>(row), hidden_size, stream[row]);
    });
    for (size_t i = 0; i < blocks.size(); ++i) run_block(worker, blocks[i], channel, contexts[i], call, stream);
    if (outputs.hidden) write_rows(worker, stream, outputs.hidden);
    if (outputs.logits || outputs.tokens) run_head(worker, *head, channel, call, stream, outputs);
  });
}

}  // namespace oslo::decode
