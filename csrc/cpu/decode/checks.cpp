// The step checks its own arguments, since that would take Python longer than the step takes.
#include <stdexcept>

#include "../products.h"
#include "step.h"

namespace oslo::decode {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("The decoding step cannot take ") + what + ".");
}

bool is_floating(const View& view) { return view && (view.dtype == Dtype::kFloat32 || view.dtype == Dtype::kBFloat16); }
bool is_floating_rows(const View& view) { return is_floating(view) && has_plain_rows(view); }
bool broadcasts(int64_t size, int64_t to) { return size == 1 || size == to; }

bool is_matrix(const View& view, int64_t rows, int64_t cols) {
  return view && has_plain_rows(view) && view.rows == rows && view.cols == cols;
}

bool is_absent_or_vector(const View& view, int64_t size) {
  return !view ||
         (is_floating_rows(view) && view.rows * view.cols == size && (view.rows == 1 || view.pitch == view.cols));
}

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
  return weight.rows;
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

void check_body(const Attention& attention, int64_t hidden_size) {
  const int64_t heads = attention.heads, kv_heads = attention.kv_heads, head_dim = attention.head_dim;
  const int64_t all_heads = heads + 2 * kv_heads;
  expect(heads > 0 && kv_heads > 0 && head_dim > 0 && heads % kv_heads == 0, "these numbers of heads");
  const int64_t projected = (all_heads + (attention.has_gate ? heads : 0)) * head_dim;
  expect(check_layers(attention.inputs, hidden_size) == projected, "layers that do not come to the heads");
  expect(check_layer(attention.out, heads * head_dim) == hidden_size, "this output layer");
  expect(int64_t(attention.places.size()) == all_heads, "this order of heads");
  for (int64_t place : attention.places) expect(0 <= place && place < all_heads, "this order of heads");

  for (const auto& [norm, count] : {std::pair{attention.query_norm, heads}, {attention.key_norm, kv_heads}})
    expect(has_width(norm, count * head_dim) || (!attention.norms_all_heads && has_width(norm, head_dim)),
           "this QK norm");
  expect(has_width(attention.inner_norm, heads * head_dim), "this norm");
  expect(is_absent_or_vector(attention.sinks, heads) && attention.window >= 0, "these sinks, or this window");
}

void check_body(const Mlp& mlp, int64_t hidden_size) {
  const int64_t width = mlp.down.inputs();
  expect(check_layers(mlp.columns, hidden_size) == (mlp.is_gated ? 2 : 1) * width,
         "an MLP whose layers differ in width");
  expect(check_layer(mlp.down, width) == hidden_size && has_width(mlp.inner_norm, width), "this MLP");
}

void check_body(const Mixture& mixture, int64_t hidden_size) {
  if (mixture.shared) check_body(*mixture.shared, hidden_size);
  if (mixture.shared_gate) expect(check_layer(*mixture.shared_gate, hidden_size) == 1, "this gate");
  for (const Mlp& expert : mixture.experts) check_body(expert, hidden_size);
  const Router& router = mixture.router;
  const int64_t experts = check_layer(router.scores, hidden_size);
  expect(router.top_k <= experts && is_absent_or_vector(router.selection_bias, experts), "this router");
}

void check_context(const Attention& attention, const Context& context, const Call& call) {
  const int64_t rows = call.x.rows, capacity = call.seen - context.dropped;
  expect(0 <= context.dropped && context.dropped < call.seen && context.window >= 0, "this position in the cache");
  for (const View* cache : {&context.keys, &context.values}) {
    const bool has_shape = cache->size[0] == rows && cache->size[1] == attention.kv_heads &&
                           cache->size[2] >= capacity && cache->cols == attention.head_dim;
    expect(is_floating_rows(*cache) && cache->dtype == call.x.dtype && has_shape, "this cache");
  }
  if (const View& mask = call.mask) {
    const bool has_shape =
        broadcasts(mask.size[0], rows) && broadcasts(mask.size[1], attention.heads) && mask.size[2] == 1;
    const bool covers_keys =
        call.first_masked <= first_visible(attention, context, call.seen) && call.first_masked + mask.cols >= call.seen;
    const bool has_dtype = is_floating(mask) || mask.dtype == Dtype::kBool;
    expect(has_dtype && has_plain_rows(mask) && has_shape && covers_keys, "this mask");
  }
  if (const auto& rotary = attention.rotary) {
    expect(size_t(context.tables) < call.tables.size(), "a block without its tables for RoPE");
    const Tables& tables = call.tables[context.tables];
    for (const View* table : {&tables.cos, &tables.sin}) {
      const bool has_shape = table->size[0] == 1 && broadcasts(table->size[1], rows) && 0 <= call.step &&
                             call.step < table->size[2] && table->cols == tables.cos.cols;
      const bool has_pairs =
          table->cols % rotary->columns_for_pair == 0 && 2 * rotary->pairs(*table) <= attention.head_dim;
      expect(is_floating_rows(*table) && has_shape && has_pairs, "these tables for RoPE");
    }
  }
}

}  // namespace

void check_model(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size) {
  for (const Block& block : blocks) {
    expect(!block.empty() && !block.front().is_parallel, "a block that has no first branch");
    for (const Branch& branch : block) {
      std::visit([&](const auto& body) { check_body(body, hidden_size); }, branch.body);
      for (const auto* norm : {&branch.norm_before, &branch.norm_after, &branch.norm_of_sum})
        expect(has_width(*norm, hidden_size), "this norm");
    }
  }
  if (head) expect(check_layer(head->layer, hidden_size) && has_width(head->norm, hidden_size), "this head");
}

void check_call(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size,
                const std::vector<Context>& contexts, const Call& call, const Outputs& outputs) {
  const int64_t rows = call.x.rows;
  const auto is_absent_or_indices = [&](const View& view) {
    return !view || (view.dtype == Dtype::kInt64 && is_matrix(view, 1, rows));
  };
  expect(is_floating(call.x) && is_matrix(call.x, rows, hidden_size) && call.seen > 0, "these hidden states");
  expect(is_absent_or_indices(call.adapters), "these adapters");
  expect(!call.slots, "these slots");
  auto context = contexts.begin();
  for (const Block& block : blocks) {
    for (const Branch& branch : block) {
      const Attention* attention = std::get_if<Attention>(&branch.body);
      if (!attention) continue;
      expect(context != contexts.end(), "a cache with fewer layers");
      check_context(*attention, *context++, call);
    }
  }
  expect(context == contexts.end(), "a cache with more layers");

  const View &hidden = outputs.hidden, &logits = outputs.logits;
  expect(!hidden || (is_floating(hidden) && is_matrix(hidden, rows, hidden_size)), "this output");
  expect(!logits || (head && is_floating(logits) && is_matrix(logits, rows, head->layer.outputs())), "this output");
  expect(!outputs.tokens || (head && is_absent_or_indices(outputs.tokens)), "this output");
}

}  // namespace oslo::decode
