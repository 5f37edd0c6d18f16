// A dense MLP, or a mixture of experts. Each expert that some row has chosen is read once, for all of those rows.
#include <cmath>

#include "pass.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

OSLO_FUNCTION Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x, Vec{}).value; }

template <uint32_t kFirst>
struct EveryOther {
  static constexpr uint32_t at(uint32_t lane) { return 2 * lane + kFirst; }
};

// The gate's features and up's, from feature i on.
OSLO_FUNCTION std::pair<Vec, Vec> gate_and_up(const Gating& gating, const float* columns, int64_t width, int64_t i,
                                              int n) {
  if (!gating.is_interleaved) return {load(columns + i, n), load(columns + width + i, n)};
  const Vec low = load(columns + 2 * i, std::min(2 * n, kLanes));
  const Vec high = 2 * n > kLanes ? load(columns + 2 * i + kLanes, 2 * n - kLanes) : Vec{};
  return {shuffle<EveryOther<0>>(low, high), shuffle<EveryOther<1>>(low, high)};
}

// What lies between an MLP's layers, for one row of the call.
void activate(const Pass& pass, const Mlp& mlp, int64_t row, const float* columns, float* out) {
  const int64_t width = mlp.down.inputs();
  with_activation(mlp.activation, [&](auto activation) {
    if (!mlp.gating) {
      return for_vectors(
          width, [&](int64_t i, int n) OSLO_INLINE { store(out + i, n, activation.at(load(columns + i, n)).value); });
    }
    const Gating gating = *mlp.gating;
    const Vec limit = splat(gating.limit);
    for_vectors(width, [&](int64_t i, int n) OSLO_INLINE {
      auto [gate, up] = gate_and_up(gating, columns, width, i, n);
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : (up < -limit ? -limit : up);
      const Vec value = gating.sharpness ? gate * sigmoid(gate * gating.sharpness) : activation.at(gate).value;
      store(out + i, n, value * (up + gating.up_offset));
    });
  });
  const View& factors = pass.call.factors;
  for_vectors(mlp.takes_factor ? width : 0, [&](int64_t i, int n) OSLO_INLINE {
    store(out + i, n, load(out + i, n) * load_parameter(factors, factors.offset(0, row, pass.block) + i, n));
  });
  if (mlp.inner_norm) normalize(*mlp.inner_norm, out, width, out);
}

// Takes the experts outside the best groups out of the ranking.
void keep_best_groups(Worker& worker, const Router& router, float* ranking) {
  const int64_t size = router.scores.outputs() / router.groups;
  float *totals = worker.own<float>(router.groups), *best = worker.own<float>(router.best_of_group);
  for (int group = 0; group < router.groups; ++group) {
    const float* members = ranking + group * size;
    std::partial_sort_copy(members, members + size, best, best + router.best_of_group, std::greater<float>());
    totals[group] = std::accumulate(best, best + router.best_of_group, 0.f);
  }
  for (int dropped = router.top_groups; dropped < router.groups; ++dropped) {
    const int64_t worst = std::min_element(totals, totals + router.groups) - totals;
    totals[worst] = kInfinity;
    std::fill_n(ranking + worst * size, size, -kInfinity);
  }
}

// out: the numbers of the row's top_k experts, and then their weights.
void choose_experts(Worker& worker, const Router& router, const float* logits, float* out) {
  const int64_t experts = router.scores.outputs();
  const size_t mark = worker.mark();
  float *scores = worker.own<float>(experts), *ranking = worker.own<float>(experts);
  for (int64_t i = 0; i < experts; ++i) scores[i] = logits[i] * router.logit_scale;
  const float top = *std::max_element(scores, scores + experts);
  for_vectors(experts, [&](int64_t i, int n) OSLO_INLINE {
    const Vec v = load(scores + i, n);
    store(scores + i, n, router.is_sigmoid ? sigmoid(v) : exponential(first(n, v - top)));
  });
  const float divisor = router.is_sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.f);
  for_vectors(experts, [&](int64_t i, int n) OSLO_INLINE {
    const Vec v = load(scores + i, n) / divisor;
    store(scores + i, n, v);
    store(ranking + i, n, router.selection_bias ? v + load_parameter(router.selection_bias, i, n) : v);
  });
  if (router.top_groups < router.groups) keep_best_groups(worker, router, ranking);

  float* weights = out + router.top_k;
  float total = router.eps;
  for (int k = 0; k < router.top_k; ++k) {
    const int64_t best = std::max_element(ranking, ranking + experts) - ranking;
    ranking[best] = -kInfinity;
    total += scores[best];
    out[k] = best;
    weights[k] = scores[best] * router.scale;
    if (router.expert_scales) weights[k] *= load_parameter(router.expert_scales, best, 1)[0];
  }
  for (int k = 0; router.normalizes && k < router.top_k; ++k) weights[k] /= total;
  worker.release(mark);
}

// One row's use of one MLP.
struct Choice {
  const Mlp* mlp;
  const float* input;
  int64_t row;
  float weight;
  const float* output = nullptr;  // of the MLP's latest layers
};

// Those of this rank's MLPs, sorted so that the rows of one are together. The shared one's come last.
std::vector<Choice> route(Pass& pass, const Mixture& mixture, Input& routed_by, Input& input) {
  const Router& router = mixture.router;
  Product products[3] = {{&router.scores, 1, &routed_by}};
  size_t count = 1;
  const auto add = [&](const std::optional<Linear>& layer) {
    return layer ? &(products[count++] = {&*layer, 1, &input}) : nullptr;
  };
  const Product *gate = add(mixture.shared_gate), *latent = add(mixture.to_latent);
  pass.multiply(products, count);

  const int64_t rows = input.rows.count;
  const Rows chosen = pass.by_row(rows, 2 * router.top_k, [&](int64_t row, float* out) {
    choose_experts(pass.worker, router, products[0].out[row], out);
  });
  const Rows x = latent ? latent->out : input.rows;
  std::vector<Choice> choices;
  for (int64_t row = 0; row < rows; ++row) {
    for (int k = 0; k < router.top_k; ++k) {
      const size_t local = int64_t(chosen[row][k]) - router.first_expert;
      if (local < mixture.experts.size())
        choices.push_back({&mixture.experts[local], x[row], row, chosen[row][router.top_k + k]});
    }
  }
  std::stable_sort(choices.begin(), choices.end(), [](const Choice& a, const Choice& b) { return a.mlp < b.mlp; });
  for (int64_t row = 0; mixture.shared && row < rows; ++row)
    choices.push_back({&*mixture.shared, input.rows[row], row, gate ? sigmoid(splat(gate->out[row][0]))[0] : 1});
  return choices;
}

// Sets each choice's output to that of its MLP's first layers, or of its last. fill(choice, out) gives their input.
template <class Fill>
void multiply_choices(Pass& pass, std::vector<Choice>& choices, const int64_t* adapters, bool is_last, Fill fill) {
  const auto layers_of = [&](const Mlp* mlp) { return is_last ? &mlp->down : mlp->columns.data(); };
  int64_t widest = 0;
  for (const Choice& choice : choices) widest = std::max(widest, layers_of(choice.mlp)->inputs());
  const Rows x = pass.by_row(choices.size(), widest, [&](int64_t i, float* out) { fill(choices[i], out); });

  std::deque<Input> inputs;
  std::vector<Product> products;
  for (size_t first = 0, last = 0; first < choices.size(); first = last) {
    const Mlp* mlp = choices[first].mlp;
    while (last < choices.size() && choices[last].mlp == mlp) ++last;
    inputs.emplace_back(x.rows(first, last - first).columns(0, layers_of(mlp)->inputs()), adapters + first);
    products.push_back({layers_of(mlp), is_last ? 1 : mlp->columns.size(), &inputs.back()});
  }
  pass.multiply(products.data(), products.size());
  auto choice = choices.begin();
  for (const Product& product : products)
    for (int64_t member = 0; member < product.out.count; ++member) choice++->output = product.out[member];
}

// Adds the choices' weighted outputs to their rows, or to zeros. The threads divide the columns, and then wait.
void add_outputs(Worker& worker, const Choice* choices, const Choice* end, bool starts_at_zero, Rows sums) {
  const auto own = worker.part_of(sums.width, kFloatsInLine);
  const int64_t begin = std::min(own.first, own.second), count = own.second - begin;
  for (int64_t row = 0; starts_at_zero && row < sums.count; ++row) std::fill_n(sums[row] + begin, count, 0.f);
  for (const Choice* choice = choices; choice != end; ++choice) {
    for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
      add_to(sums[choice->row], begin + i, n, load(choice->output + begin + i, n) * choice->weight);
    });
  }
  worker.wait();
}

}  // namespace

Rows run_mixture(Pass& pass, const Mixture& mixture, Input routed_by, Input input) {
  Worker& worker = pass.worker;
  std::vector<Choice> choices = route(pass, mixture, routed_by, input);
  int64_t* adapters = worker.own<int64_t>(choices.size());
  for (size_t i = 0; i < choices.size(); ++i) adapters[i] = input.adapters ? input.adapters[choices[i].row] : -1;
  multiply_choices(pass, choices, adapters, false, [](const Choice& choice, float* out) {
    std::copy_n(choice.input, choice.mlp->columns.front().inputs(), out);
  });
  multiply_choices(pass, choices, adapters, true, [&](const Choice& choice, float* out) {
    activate(pass, *choice.mlp, choice.row, choice.output, out);
  });

  const int64_t rows = input.rows.count;
  const Choice* end = choices.data() + choices.size();
  const Choice* after_latents = mixture.from_latent && mixture.shared ? end - rows : end;
  const Rows mixed = pass.shared_rows(rows, mixture.experts.front().down.outputs());
  add_outputs(worker, choices.data(), after_latents, true, mixed);
  if (!mixture.from_latent) return mixed;
  if (mixture.sums_latents) pass.sum_over_ranks(mixed);
  const Rows widened = pass.multiply(&*mixture.from_latent, 1, {mixed, input.adapters});
  const bool is_another_ranks = mixture.sums_latents && mixture.router.first_expert > 0;  // the ranks' sum has it once
  add_outputs(worker, after_latents, end, is_another_ranks, widened);
  return widened;
}

Rows run_body(Pass& pass, const Mlp& mlp, Input input) {
  const Rows columns = pass.multiply(mlp.columns.data(), mlp.columns.size(), input);
  const Rows activated = pass.by_row(columns.count, mlp.down.inputs(),
                                     [&](int64_t row, float* out) { activate(pass, mlp, row, columns[row], out); });
  return pass.multiply(&mlp.down, 1, {activated, input.adapters});
}

}  // namespace oslo::decode
