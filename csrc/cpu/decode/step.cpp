#include <cmath>
#include <stdexcept>

#include "../matvec.h"
#include "pass.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

OSLO_FUNCTION Vec rounded_to(Dtype dtype, Vec v) {
  return dtype == Dtype::kFloat32 ? v : (Vec)(widen(to_bfloat16(v)) << 16);
}

// The input of a product, from the stream, of which each thread has only its own rows.
Input normalized(Pass& pass, const Norm* norm, Rows stream) {
  const Rows rows = pass.by_row(stream.count, stream.width, [&](int64_t row, float* out) {
    if (norm) normalize(*norm, stream[row], stream.width, out);
    else std::copy_n(stream[row], stream.width, out);
  });
  return {rows, pass.call.adapters.row<int64_t>(0)};
}

const Norm* if_any(const std::optional<Norm>& norm) { return norm ? &*norm : nullptr; }

// This thread's rows of x, in its own memory, after the norm if there is one.
Rows own_copy(Pass& pass, const Norm* norm, Rows x) {
  const Rows y = pass.worker.own_rows(x.count, x.width);
  for (auto [row, end] = pass.own_part(x.count); row < end; ++row) {
    if (norm) normalize(*norm, x[row], x.width, y[row]);
    else std::copy_n(x[row], x.width, y[row]);
  }
  return y;
}

void add_own_rows(const Pass& pass, Rows terms, float factor, Rows sums) {
  for (auto [row, end] = pass.own_part(sums.count); row < end; ++row) {
    float* sum = sums[row];
    const float* term = terms[row];
    for_vectors(sums.width, [&](int64_t i, int n) OSLO_INLINE { add_to(sum, i, n, load(term + i, n) * factor); });
  }
}

Rows with_experts(Pass& pass, const ExpertsBeside& beside, Rows source, Rows body) {
  const Rows sums = own_copy(pass, &beside.norm_of_body, body);
  const Input routed_by = normalized(pass, &beside.router_norm, source);
  const Rows routed = run_mixture(pass, beside.mixture, routed_by, normalized(pass, &beside.norm_before, source));
  if (beside.is_partial) pass.sum_over_ranks(routed);
  add_own_rows(pass, own_copy(pass, &beside.norm_after, routed), 1, sums);
  return sums;
}

void run_branch(Pass& pass, const Branch& branch, Rows source, Rows stream) {
  const Input input = normalized(pass, if_any(branch.norm_before), source);
  Rows result = std::visit([&](const auto& body) { return run_body(pass, body, input); }, branch.body);
  if (branch.is_partial) pass.sum_over_ranks(result);
  if (branch.beside) result = with_experts(pass, *branch.beside, source, result);
  if (branch.norm_after) result = own_copy(pass, &*branch.norm_after, result);
  add_own_rows(pass, result, branch.multiplier, stream);
  for (auto [row, end] = pass.own_part(stream.count); branch.norm_of_sum && row < end; ++row)
    normalize(*branch.norm_of_sum, stream[row], stream.width, stream[row]);
  pass.end_branch();
}

void run_block(Pass& pass, const Block& block, Rows stream) {
  const size_t mark = pass.worker.mark();
  const std::vector<Branch>& branches = block.branches;
  Rows source = stream;
  for (size_t i = 0; i < branches.size(); ++i) {
    const bool is_read_again = i + 1 < branches.size() && branches[i + 1].is_parallel;
    if (!branches[i].is_parallel) source = is_read_again ? own_copy(pass, nullptr, stream) : stream;
    run_branch(pass, branches[i], source, stream);
  }

  // Between blocks the stream has the model's dtype, so that blocks give the same in one call as in one call each.
  const float scale = block.output_scale ? load_parameter(block.output_scale, 0, 1)[0] : 1;
  for (auto [row, end] = pass.own_part(stream.count); row < end; ++row) {
    float* values = stream[row];
    for_vectors(stream.width, [&](int64_t i, int n) OSLO_INLINE {
      store(values + i, n, rounded_to(pass.call.x.dtype, load(values + i, n) * scale));
    });
  }
  pass.worker.release(mark);
  ++pass.block;
}

void write_columns(const Worker& worker, Rows rows, const View& out) {
  const auto own = worker.part_of(rows.width, kFloatsInLine);
  with_type(out, [&](auto type) {
    for (int64_t row = 0; own.first < own.second && row < rows.count; ++row)
      convert(rows[row] + own.first, own.second - own.first, out.row<decltype(type)>(row) + own.first);
  });
}

// Each thread writes some rows if those are divided, and otherwise some columns.
void write_stream(const Pass& pass, Rows stream, const View& out) {
  if (!pass.divides(stream.count)) return write_columns(pass.worker, stream, out);
  with_type(out, [&](auto type) {
    for (auto [row, end] = pass.own_part(stream.count); row < end; ++row)
      convert(stream[row], stream.width, out.row<decltype(type)>(row));
  });
}

// Fills in the other ranks' outputs of a layer. It is a sum, since their numbers may differ.
void gather(Channel* channel, const Linear& layer, Rows out) {
  if (!channel) throw std::invalid_argument("The decoding step needs a channel to the other ranks.");
  std::vector<float> all(out.count * out.width);
  for (int64_t row = 0; row < out.count; ++row)
    std::copy_n(out[row] + layer.first_output, layer.weight.rows, &all[row * out.width + layer.first_output]);
  channel->all_reduce(all.data(), all.size());
  for (int64_t row = 0; row < out.count; ++row) std::copy_n(&all[row * out.width], out.width, out[row]);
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

Input wanted_rows(Pass& pass, const Input& all) {
  const View& wanted = pass.call.wanted;
  if (!wanted) return all;
  const int64_t* rows = wanted.row<int64_t>(0);
  int64_t* adapters = all.adapters ? pass.worker.own<int64_t>(wanted.cols) : nullptr;
  for (int64_t i = 0; adapters && i < wanted.cols; ++i) adapters[i] = all.adapters[rows[i]];
  const auto copy = [&](int64_t i, float* out) { std::copy_n(all.rows[rows[i]], all.rows.width, out); };
  return {pass.by_row(wanted.cols, all.rows.width, copy), adapters};
}

void run_head(Pass& pass, const Head& head, Rows stream, const Outputs& outputs) {
  Worker& worker = pass.worker;
  Channel* channel = pass.channel;
  const Dtype dtype = pass.call.is_autocast ? Dtype::kBFloat16 : pass.call.x.dtype;
  const Rows logits = pass.multiply(&head.layer, 1, wanted_rows(pass, normalized(pass, if_any(head.norm), stream)));
  const int64_t rows = logits.count;
  Winner* by_thread =
      reinterpret_cast<Winner*>(worker.shared(worker.threads() * rows * sizeof(Winner) / sizeof(float)));
  const auto [begin, end] = worker.part_of(logits.width, kFloatsInLine);
  for (int64_t row = 0; row < rows; ++row) {
    Winner winner;
    if (begin < end) {
      winner = finish_logits(head, dtype, logits[row] + begin, end - begin);
      winner.token += head.first_token + begin;
    }
    by_thread[worker.index() * rows + row] = winner;
  }
  if (outputs.logits) write_columns(worker, logits, outputs.logits);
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

void Pass::multiply(Product* products, size_t count) {
  decode::multiply(worker, products, count);
  for (const Product* product = products; product != products + count; ++product) {
    int64_t column = 0;
    for (const Linear* layer = product->layers; layer != product->layers + product->count; ++layer) {
      const Rows out = product->out.columns(column, layer->outputs());
      if (layer->all_outputs) worker.alone([&] { gather(channel, *layer, out); });
      column += layer->outputs();
    }
  }
}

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

void normalize_parts(const Norm& norm, const float* x, int64_t width, int64_t part, float* y) {
  const bool shares_weights = norm.weight.rows * norm.weight.cols == part;
  for (int64_t start = 0; start < width; start += part)
    normalize(norm, x + start, part, y + start, shares_weights ? 0 : start);
}

void run(const std::vector<Block>& blocks, const Head* head, Channel* channel, const Contexts& contexts,
         const Call& call, const Outputs& outputs) {
  const int64_t rows = call.x.rows, hidden_size = call.x.cols;
  static thread_local Pass::SharedMemory memory_of_caller;
  Pass::SharedMemory& memory = memory_of_caller;
  Worker::run(threads_for(hidden_size, rows * hidden_size * hidden_size) > 1, [&](Worker& worker) {
    Pass pass(worker, memory, channel, contexts, call);
    const Rows stream = worker.own_rows(rows, hidden_size);
    with_type(call.x, [&](auto type) {
      for (auto [row, end] = pass.own_part(rows); row < end; ++row)
        convert(call.x.row<decltype(type)>(row), hidden_size, stream[row]);
    });
    for (const Block& block : blocks) run_block(pass, block, stream);
    if (outputs.hidden) write_stream(pass, stream, outputs.hidden);
    if (outputs.logits || outputs.tokens) run_head(pass, *head, stream, outputs);
  });
}

}  // namespace oslo::decode
