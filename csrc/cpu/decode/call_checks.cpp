// The checks of a call and its cache, which are made for each.
#include <array>

#include "checks.h"

namespace oslo::decode {
namespace {

bool are_indices(const View& view, int64_t count) { return view.dtype == Dtype::kInt64 && is_matrix(view, 1, count); }

// The largest of some numbers, none of which may be negative.
int64_t largest_of(const View& numbers, int64_t count, const char* what) {
  expect(are_indices(numbers, count), what);
  const auto [least, most] = std::minmax_element(numbers.row<int64_t>(0), numbers.row<int64_t>(0) + count);
  expect(*least >= 0, what);
  return *most;
}

class CallCheck {
 public:
  CallCheck(const Contexts& contexts, const Call& call) : contexts_(contexts), call_(call), rows_(call.x.rows) {
    if (!call.flat) {
      expect(call.seen > 0, "this position in the cache");
      return;
    }
    const FlatRows& flat = *call.flat;
    const int64_t last_chunk = largest_of(flat.chunks, rows_, "these chunks");
    largest_of(flat.positions, rows_, "these positions");
    expect(!call.mask, "a mask in a flat batch");
    for (const View& pages : flat.pages)
      expect(pages && pages.dtype == Dtype::kInt64 && has_plain_rows(pages) && last_chunk < pages.rows, "these pages");
    if (contexts.states.empty()) return;
    for (const View* slots : {&flat.slots, &flat.snapshots})
      last_slot_ = std::max(last_slot_, largest_of(*slots, rows_, "these slots"));
    largest_of(flat.is_answer, rows_, "these slots");
  }

  void check(const Attention& attention, int64_t) {
    const int64_t head_dim = attention.head_dim;
    check_tables(attention.rotary, next_keys(attention.heads, attention.kv_heads, head_dim, head_dim), head_dim);
  }

  void check(const LatentAttention& attention, int64_t) {
    const int64_t heads = attention.heads, latent_dim = attention.latent_dim;
    const KeyContext& context = next_keys(heads, 1, latent_dim + attention.shared_dim, latent_dim);
    const bool has_shape = is_matrix(context.expansion, heads * (attention.own_dim + attention.value_dim), latent_dim);
    expect(has_shape && is_floating(context.expansion), "this matrix for the latents");
    check_tables(attention.rotary, context, attention.shared_dim);
  }

  void check(const Recurrence& recurrence, int64_t) {
    expect(states_ < contexts_.states.size(), "a cache with fewer layers");
    const auto& [inputs, states] = contexts_.states[states_++];
    const auto has_slots = [&](int64_t slots) { return call_.flat ? last_slot_ < slots : slots == rows_; };
    const bool has_taps = inputs.size[2] == recurrence.conv.cols && inputs.cols == recurrence.conv.rows;
    expect(is_floating(inputs) && inputs.size[0] == 1 && has_slots(inputs.size[1]) && has_taps, "these states");
    if (recurrence.rule == Recurrence::kConvolution) return;
    const int64_t width = recurrence.rule == Recurrence::kDeltaRule ? recurrence.head_dim : recurrence.group_dim;
    const int64_t lines = recurrence.head_dim * recurrence.group_dim / width;
    const bool has_shape = states.size[1] == recurrence.heads && states.size[2] == lines && states.cols == width;
    const bool is_dense = is_floating_rows(states) && (lines == 1 || states.stride[2] == width);
    expect(has_shape && is_dense && has_slots(states.size[0]), "these states");
  }

  void check(const Mlp& mlp, int64_t block) {
    const View& factors = call_.factors;
    const bool has_shape = factors.size[1] == rows_ && block < factors.size[2] && factors.cols == mlp.down.inputs();
    expect(!mlp.takes_factor || (is_floating_rows(factors) && has_shape), "these inputs for each block");
  }

  void check(const Mixture&, int64_t) {}

  bool has_used_all() const { return keys_ == contexts_.keys.size() && states_ == contexts_.states.size(); }

 private:
  const KeyContext& next_keys(int64_t heads, int64_t kv_heads, int64_t key_dim, int64_t value_dim) {
    expect(keys_ < contexts_.keys.size(), "a cache with fewer layers");
    const KeyContext& context = contexts_.keys[keys_++];
    const View &keys = context.keys, &values = context.values;
    const bool are_alike = keys.dtype == values.dtype && std::equal(keys.size, keys.size + 3, values.size);
    const bool has_heads = keys.size[1] == kv_heads && keys.cols == key_dim && values.cols == value_dim;
    expect(is_floating_rows(keys) && is_floating_rows(values) && are_alike && has_heads, "this cache");
    expect(context.window >= 0 && context.dropped >= 0, "this position in the cache");
    call_.flat ? check_pages(context) : check_sequences(context, heads);
    return context;
  }

  void check_pages(const KeyContext& context) {
    const std::vector<View>& pools = call_.flat->pages;
    expect(size_t(context.pool) < pools.size() && context.keys.size[2] == kPageTokens, "these pages");
    const std::array<int64_t, 4> use{context.pool, context.window, context.dropped, context.keys.size[0]};
    if (std::find(checked_pages_.begin(), checked_pages_.end(), use) != checked_pages_.end()) return;
    for (int64_t row = 0; row < rows_; ++row)
      expect(call_.reach(context, row).is_within(pools[context.pool].cols, context.keys.size[0]), "these pages");
    checked_pages_.push_back(use);
  }

  void check_sequences(const KeyContext& context, int64_t heads) const {
    const int64_t held = call_.seen - context.dropped;
    expect(context.keys.size[0] == rows_ && 0 < held && held <= context.keys.size[2], "this position in the cache");
    if (const View& mask = call_.mask) {
      const bool has_shape = broadcasts(mask.size[0], rows_) && broadcasts(mask.size[1], heads) && mask.size[2] == 1;
      const bool covers_keys =
          call_.first_masked <= call_.reach(context, 0).begin && call_.first_masked + mask.cols >= call_.seen;
      const bool has_dtype = is_floating(mask) || mask.dtype == Dtype::kBool;
      expect(has_dtype && has_plain_rows(mask) && has_shape && covers_keys, "this mask");
    }
  }

  void check_tables(const std::optional<Rotary>& rotary, const KeyContext& context, int64_t width) const {
    if (!rotary || (rotary->is_optional && call_.tables.empty())) return;
    expect(size_t(context.tables) < call_.tables.size(), "a block without its tables for RoPE");
    const Tables& tables = call_.tables[context.tables];
    for (const View* table : {&tables.cos, &tables.sin}) {
      const bool has_rows = call_.flat
                                ? table->size[1] == 1 && table->size[2] == rows_
                                : broadcasts(table->size[1], rows_) && 0 <= call_.step && call_.step < table->size[2];
      const bool has_pairs = table->cols % rotary->columns_for_pair == 0 && 2 * rotary->pairs(*table) <= width;
      const bool has_shape = table->size[0] == 1 && has_rows && table->cols == tables.cos.cols;
      expect(is_floating_rows(*table) && has_shape && has_pairs, "these tables for RoPE");
    }
  }

  const Contexts& contexts_;
  const Call& call_;
  const int64_t rows_;
  int64_t last_slot_ = 0;
  size_t keys_ = 0, states_ = 0;                       // how many the branches have taken
  std::vector<std::array<int64_t, 4>> checked_pages_;  // most blocks read the same ones
};

}  // namespace

void check_call(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size, const Contexts& contexts,
                const Call& call, const Outputs& outputs) {
  const int64_t rows = call.x.rows, wanted = call.wanted ? call.wanted.cols : rows;
  expect(is_floating(call.x) && is_matrix(call.x, rows, hidden_size), "these hidden states");
  expect(!call.adapters || are_indices(call.adapters, rows), "these adapters");
  const bool has_wanted = !call.wanted || largest_of(call.wanted, wanted, "these rows for the head") < rows;
  expect(has_wanted && wanted <= rows, "these rows for the head");
  CallCheck branches(contexts, call);
  for (size_t block = 0; block < blocks.size(); ++block) {
    for (const Branch& branch : blocks[block].branches)
      std::visit([&](const auto& body) { branches.check(body, block); }, branch.body);
  }
  expect(branches.has_used_all(), "a cache with more layers");

  const View &hidden = outputs.hidden, &logits = outputs.logits;
  expect(!hidden || (is_floating(hidden) && is_matrix(hidden, rows, hidden_size)), "this output");
  expect(!logits || (head && is_floating(logits) && is_matrix(logits, wanted, head->layer.outputs())), "this output");
  expect(!outputs.tokens || (head && are_indices(outputs.tokens, wanted)), "this output");
}

}  // namespace oslo::decode
