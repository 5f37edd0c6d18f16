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
void join(Worker& worker, const Branch& branch, Channel* channel, Rows body, Rows stream) {
  if (branch.is_partial) worker.alone([&] { channel->all_reduce(body.data, body.count * body.pitch); });
  const Rows result = normalized(worker, branch.norm_after, body);
  for (int64_t row = 0; row < stream.count; ++row) {
    for_vectors(stream.width, [&](int64_t i, int n) OSLO_INLINE {
      add_to(stream[row], i, n, load(result[row] + i, n) * branch.multiplier);
    });
    if (branch.norm_of_sum) normalize(*branch.norm_of_sum, stream[row], stream.width, stream[row]);
  }
}

Rows copied(Worker& worker, Rows x) {
  const Rows copy = worker.own_rows(x.count, x.width);
  std::copy_n(x.data, x.count * x.pitch, copy.data);
  return copy;
}

void run_block(Worker& worker, const Block& block, Channel* channel, Pass& pass, Rows stream) {
  const size_t mark = worker.mark();
  Rows source = stream;
  for (size_t i = 0; i < block.size(); ++i) {
    const Branch& branch = block[i];
    const bool is_read_again = i + 1 < block.size() && block[i + 1].is_parallel;
    if (!branch.is_parallel) source = is_read_again ? copied(worker, stream) : stream;
    const Input input{normalized(worker, branch.norm_before, source), pass.call.adapters.row<int64_t>(0)};
    const Rows result = std::visit([&](const auto& body) { return run_body(worker, body, pass, input); }, branch.body);
    join(worker, branch, channel, result, stream);
  }

  // Between blocks the stream has the model's dtype, so that blocks give the same in one call as in one call each.
  for (int64_t row = 0; row < stream.count; ++row) {
    for_vectors(stream.width, [&](int64_t i, int n) OSLO_INLINE {
      store(stream[row] + i, n, rounded_to(pass.call.x.dtype, load(stream[row] + i, n)));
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
    Pass pass{call, contexts.data()};
    for (const Block& block : blocks) run_block(worker, block, channel, pass, stream);
    if (outputs.hidden) write_rows(worker, stream, outputs.hidden);
    if (outputs.logits || outputs.tokens) run_head(worker, *head, channel, call, stream, outputs);
  });
}

}  // namespace oslo::decode
