// A dense MLP, or a mixture of experts. Each expert that some row has chosen is read once, for all of those rows.
#include <cmath>
#include <numeric>

#include "step.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Rows activated(Worker& worker, const Mlp& mlp, Rows columns) {
  const Rows out = worker.own_rows(columns.count, mlp.down.inputs());
  for (int64_t row = 0; row < out.count; ++row) {
    with_activation(mlp.activation, [&](auto activation) {
      for_vectors(out.width, [&](int64_t i, int n) OSLO_INLINE {
        const Vec value = activation.at(load(columns[row] + i, n)).value;
        store(out[row] + i, n, mlp.is_gated ? value * load(columns[row] + out.width + i, n) : value);
      });
    });
    if (mlp.inner_norm) normalize(*mlp.inner_norm, out[row], out.width, out[row]);
  }
  return out;
}

// One row's use of one MLP.
struct Choice {
  const Mlp* mlp;
  int64_t row;
  float weight;
};

// Adds the experts of this rank's that the row chooses.
void choose_experts(Worker& worker, const Mixture& mixture, const float* logits, int64_t row,
                    std::vector<Choice>& choices) {
  const Router& router = mixture.router;
  const int64_t experts = router.scores.outputs();
  const size_t mark = worker.mark();
  float *scores = worker.own<float>(experts), *ranking = worker.own<float>(experts);
  const float top = *std::max_element(logits, logits + experts);
  for (int64_t i = 0; i < experts; ++i) scores[i] = router.is_sigmoid ? sigmoid(logits[i]) : std::exp(logits[i] - top);
  const float divisor = router.is_sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.f);
  for (int64_t i = 0; i < experts; ++i) {
    scores[i] /= divisor;
    ranking[i] = scores[i] + (router.selection_bias ? load_parameter(router.selection_bias, i, 1)[0] : 0);
  }

  const size_t first_choice = choices.size();
  float total = 1e-20f;
  for (int k = 0; k < router.top_k; ++k) {
    const int64_t best = std::max_element(ranking, ranking + experts) - ranking;
    ranking[best] = -kInfinity;
    total += scores[best];
    const size_t local = best - router.first_expert;
    if (local < mixture.experts.size()) choices.push_back({&mixture.experts[local], row, scores[best] * router.scale});
  }
  for (size_t i = first_choice; router.normalizes && i < choices.size(); ++i) choices[i].weight /= total;
  worker.release(mark);
}

// Sorted so that the rows of one MLP are together.
std::vector<Choice> route(Worker& worker, const Mixture& mixture, Input& input) {
  Product products[2] = {{&mixture.router.scores, 1, &input}};
  if (mixture.shared_gate) products[1] = {&*mixture.shared_gate, 1, &input};
  multiply(worker, products, mixture.shared_gate ? 2 : 1);

  std::vector<Choice> choices;
  for (int64_t row = 0; row < input.rows.count; ++row)
    choose_experts(worker, mixture, products[0].out[row], row, choices);
  std::stable_sort(choices.begin(), choices.end(), [](const Choice& a, const Choice& b) { return a.mlp < b.mlp; });
  for (int64_t row = 0; mixture.shared && row < input.rows.count; ++row)
    choices.push_back({&*mixture.shared, row, mixture.shared_gate ? sigmoid(products[1].out[row][0]) : 1});
  return choices;
}

}  // namespace

Rows run_body(Worker& worker, const Mixture& mixture, Pass&, Input input) {
  const std::vector<Choice> choices = route(worker, mixture, input);
  const int64_t hidden_size = input.rows.width;
  const Rows gathered = worker.own_rows(choices.size(), hidden_size);
  int64_t* adapters = worker.own<int64_t>(choices.size());
  for (size_t i = 0; i < choices.size(); ++i) {
    std::copy_n(input.rows[choices[i].row], hidden_size, gathered[i]);
    adapters[i] = input.adapters ? input.adapters[choices[i].row] : -1;
  }

  std::deque<Input> inputs;
  std::vector<Product> products;
  std::vector<size_t> starts;  // each product's first choice
  for (size_t first = 0, last = 0; first < choices.size(); first = last) {
    const Mlp* mlp = choices[first].mlp;
    while (last < choices.size() && choices[last].mlp == mlp) ++last;
    inputs.emplace_back(gathered.rows(first, last - first), adapters + first);
    products.push_back({mlp->columns.data(), mlp->columns.size(), &inputs.back()});
    starts.push_back(first);
  }
  multiply(worker, products.data(), products.size());
  for (size_t i = 0; i < products.size(); ++i) {
    const Mlp& mlp = *choices[starts[i]].mlp;
    inputs.emplace_back(activated(worker, mlp, products[i].out), adapters + starts[i]);
    products[i] = {&mlp.down, 1, &inputs.back()};
  }
  multiply(worker, products.data(), products.size());

  const int64_t rows = input.rows.count, pitch = round_up(hidden_size, kFloatsInLine);
  const Rows mixed{worker.shared(rows * pitch), rows, hidden_size, pitch};
  const auto own = worker.part_of(hidden_size, kFloatsInLine);
  const int64_t begin = std::min(own.first, own.second), count = own.second - begin;
  for (int64_t row = 0; row < rows; ++row) std::fill_n(mixed[row] + begin, count, 0.f);
  for (size_t index = 0; index < products.size(); ++index) {
    for (int64_t member = 0; member < products[index].out.count; ++member) {
      const Choice& choice = choices[starts[index] + member];
      for_vectors(count, [&](int64_t i, int n) OSLO_INLINE {
        add_to(mixed[choice.row], begin + i, n, load(products[index].out[member] + begin + i, n) * choice.weight);
      });
    }
  }
  worker.wait();
  return mixed;
}

Rows run_body(Worker& worker, const Mlp& mlp, Pass&, Input input) {
  const Rows columns = multiply(worker, mlp.columns.data(), mlp.columns.size(), input);
  return multiply(worker, &mlp.down, 1, {activated(worker, mlp, columns), input.adapters});
}

}  // namespace oslo::decode
