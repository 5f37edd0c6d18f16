// The checks of the weights, which are made once.
#include "checks.h"

namespace oslo::decode {
namespace {

// Returns the number of its outputs.
int64_t check_layer(const Linear& layer, int64_t inputs) {
  const View& weight = layer.weight;
  expect(is_floating(weight) && is_operand(weight) && weight.rows && weight.cols == inputs, "this weight");
  expect(!layer.int8 || layer.int8->has_shape_of(weight), "these int8 weights");
  expect(is_absent_or_vector(layer.bias, weight.rows), "this bias");
  for (const LowRank& update : layer.updates) {
    const bool has_shapes =
        is_matrix(update.a, update.a.rows, inputs) && is_matrix(update.b, weight.rows, update.a.rows);
    expect(has_shapes && is_floating(update.a) && is_floating(update.b), "this adapter");
  }
  expect(layer.first_output >= 0 && layer.first_output + weight.rows <= layer.outputs(), "this part of a layer");
  return layer.outputs();
}

int64_t check_layers(const std::vector<Linear>& layers, int64_t inputs) {
  int64_t outputs = 0;
  for (const Linear& layer : layers) outputs += check_layer(layer, inputs);
  return outputs;
}

bool has_width(const std::optional<Norm>& norm, int64_t width) {
  return !norm || (is_absent_or_vector(norm->weight, width) && is_absent_or_vector(norm->bias, width) &&
                   (norm->weight || !norm->bias));
}

bool has_parts(const std::optional<Norm>& norm, int64_t width, int64_t part) {
  return part > 0 && width % part == 0 && (has_width(norm, width) || has_width(norm, part));
}

void check_body(const Attention& attention, int64_t hidden_size) {
  const int64_t heads = attention.heads, kv_heads = attention.kv_heads, head_dim = attention.head_dim;
  expect(heads > 0 && kv_heads > 0 && head_dim > 0 && heads % kv_heads == 0, "these numbers of heads");
  expect(check_layer(attention.out, heads * head_dim) == hidden_size, "this output layer");
  const int64_t places = attention.places.size(), gates = attention.gates.size();
  expect((places == heads || places == heads + 2 * kv_heads) && (!gates || gates == heads), "this order of heads");
  int64_t last_place = 0;
  for (const auto* list : {&attention.places, &attention.gates}) {
    for (const int64_t place : *list) {
      expect(place >= 0, "this order of heads");
      last_place = std::max(last_place, place);
    }
  }
  expect(check_layers(attention.inputs, hidden_size) == (last_place + 1) * head_dim,
         "layers that do not come to the heads");

  for (const auto& [norm, count] :
       {std::pair{attention.query_norm, heads}, {attention.key_norm, kv_heads}, {attention.value_norm, kv_heads}})
    expect(has_parts(norm, count * head_dim, (attention.norms_all_heads ? count : 1) * head_dim), "this QK norm");
  expect(has_width(attention.inner_norm, heads * head_dim), "this norm");
  expect(is_absent_or_vector(attention.sinks, heads), "these sinks");
}

void check_body(const LatentAttention& attention, int64_t hidden_size) {
  const int64_t heads = attention.heads, shared_dim = attention.shared_dim;
  const bool are_positive = std::min({heads, attention.own_dim, attention.latent_dim, attention.value_dim}) > 0;
  expect(are_positive && shared_dim >= 0 && !(attention.sorts_pairs && shared_dim % 2), "these sizes of heads");
  int64_t queries = check_layers(attention.inputs, hidden_size) - attention.latent_dim - shared_dim;
  if (attention.query_up) {
    expect(attention.query_norm && has_width(attention.query_norm, queries), "this norm");
    queries = check_layer(*attention.query_up, queries);
  }
  expect(queries == heads * (attention.own_dim + shared_dim), "layers that do not come to the heads");
  expect(has_width(attention.latent_norm, attention.latent_dim), "this norm");
  expect(check_layer(attention.out, heads * attention.value_dim) == hidden_size, "this output layer");
}

// Returns the channels of the convolution.
int64_t check_sections(const Recurrence& recurrence) {
  const std::vector<int64_t>& sizes = recurrence.sizes;
  const int64_t heads = recurrence.heads, width = heads * recurrence.head_dim, group_dim = recurrence.group_dim;
  using Sizes = std::vector<int64_t>;
  if (recurrence.rule == Recurrence::kConvolution) {
    expect(sizes == Sizes(3, width), "these sections");
    return width;
  }
  expect(sizes.size() > 3 && group_dim > 0 && recurrence.groups > 0 && heads % recurrence.groups == 0, "these groups");
  const int64_t grouped = sizes[1], steps = sizes[3];
  if (const auto& shared = recurrence.shared_group) {
    const bool has_part = shared->first_feature >= 0 && grouped >= 0 && shared->first_feature + grouped <= group_dim;
    expect(recurrence.groups == 1 && 0 <= shared->group && shared->group < shared->groups && has_part, "these groups");
  } else {
    expect(grouped == recurrence.groups * group_dim, "these groups");
  }
  if (recurrence.rule == Recurrence::kDeltaRule) {
    const bool has_decays = steps == heads || steps == heads * group_dim;
    expect(has_decays && sizes == Sizes{grouped, grouped, width, steps, heads, width}, "these sections");
  } else {
    expect(sizes == Sizes{width, grouped, grouped, heads, width} && recurrence.skip, "these sections");
  }
  const bool has_rates = recurrence.log_rate && is_absent_or_vector(recurrence.log_rate, heads);
  const bool has_bias = recurrence.bias && is_absent_or_vector(recurrence.bias, steps);
  expect(has_rates && has_bias && is_absent_or_vector(recurrence.skip, heads), "these parameters of a recurrence");
  return width + 2 * grouped;
}

void check_body(const Recurrence& recurrence, int64_t hidden_size) {
  const int64_t width = recurrence.heads * recurrence.head_dim;
  expect(recurrence.heads > 0 && recurrence.head_dim > 0, "these numbers of heads");
  const int64_t channels = check_sections(recurrence);
  std::vector<int64_t> widths{check_layers(recurrence.inputs, hidden_size)};
  for (const Linear& layer : recurrence.later) {
    widths[0] -= layer.inputs();
    widths.push_back(check_layer(layer, layer.inputs()));
  }
  int64_t features = 0;
  for (const auto& [source, first, count] : recurrence.order) {
    expect(size_t(source) < widths.size() && first >= 0 && count >= 0 && first + count <= widths[source],
           "layers that do not come to the sections");
    features += count;
  }
  const bool uses_all = features == std::accumulate(widths.begin(), widths.end(), int64_t{});
  expect(uses_all && features == recurrence.start_of(recurrence.sizes.size()),
         "layers that do not come to the sections");
  expect(widths[0] > 0 && is_absent_or_vector(recurrence.scales, widths[0]), "these scales");
  expect(is_floating_rows(recurrence.conv) && recurrence.conv.rows == channels, "this convolution");
  expect(is_absent_or_vector(recurrence.conv_bias, channels), "this convolution");
  if (recurrence.norm_groups) {
    const bool has_group = 0 <= recurrence.norm_group && recurrence.norm_group < recurrence.norm_groups;
    expect(has_group && recurrence.norm && recurrence.norm->weight && has_width(recurrence.norm, width), "this norm");
  } else {
    expect(!recurrence.norm || has_parts(recurrence.norm, width, recurrence.norm_size), "this norm");
  }
  expect(check_layer(recurrence.out, width) == hidden_size, "this output layer");
}

void check_body(const Mlp& mlp, int64_t hidden_size) {
  const int64_t width = mlp.down.inputs();
  expect(check_layers(mlp.columns, hidden_size) == (mlp.gating ? 2 : 1) * width, "an MLP whose layers differ in width");
  expect(check_layer(mlp.down, width) == hidden_size && has_width(mlp.inner_norm, width), "this MLP");
}

void check_body(const Mixture& mixture, int64_t hidden_size) {
  if (mixture.shared) check_body(*mixture.shared, hidden_size);
  if (mixture.shared_gate) expect(check_layer(*mixture.shared_gate, hidden_size) == 1, "this gate");
  const int64_t width = mixture.to_latent ? check_layer(*mixture.to_latent, hidden_size) : hidden_size;
  expect((mixture.from_latent ? check_layer(*mixture.from_latent, width) : width) == hidden_size, "these latents");
  expect(!mixture.experts.empty() && !(mixture.shared && mixture.shared->takes_factor), "these experts");
  for (const Mlp& expert : mixture.experts) {
    expect(!expert.takes_factor, "these experts");
    check_body(expert, width);
  }
  const Router& router = mixture.router;
  const int64_t experts = check_layer(router.scores, hidden_size);
  const bool has_groups = 0 < router.top_groups && router.top_groups <= router.groups && experts % router.groups == 0 &&
                          0 < router.best_of_group && router.best_of_group <= experts / router.groups;
  expect(has_groups && 0 < router.top_k && router.top_k <= experts / router.groups * router.top_groups, "this router");
  for (const View* numbers : {&router.selection_bias, &router.expert_scales})
    expect(is_absent_or_vector(*numbers, experts), "this router");
}

void check_branch(const Branch& branch, int64_t hidden_size) {
  std::visit([&](const auto& body) { check_body(body, hidden_size); }, branch.body);
  for (const auto* norm : {&branch.norm_before, &branch.norm_after, &branch.norm_of_sum})
    expect(has_width(*norm, hidden_size), "this norm");
  if (const auto& beside = branch.beside) {
    check_body(beside->mixture, hidden_size);
    for (const Norm* norm : {&beside->norm_of_body, &beside->router_norm, &beside->norm_before, &beside->norm_after})
      expect(has_width(*norm, hidden_size), "this norm");
  }
}

}  // namespace

void check_model(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size) {
  for (const Block& block : blocks) {
    expect(!block.branches.empty() && !block.branches.front().is_parallel, "a block that has no first branch");
    expect(is_absent_or_vector(block.output_scale, 1), "this scale of a block");
    for (const Branch& branch : block.branches) check_branch(branch, hidden_size);
  }
  if (head) expect(check_layer(head->layer, hidden_size) && has_width(head->norm, hidden_size), "this head");
}

}  // namespace oslo::decode
