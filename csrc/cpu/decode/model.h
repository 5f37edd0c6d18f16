// A rank's blocks as the decoding step sees them. The formulas in oslo/families say what each part computes, and
// oslo/decoding/layout.py has these structs field for field. They point into the model's own parameters.
#pragma once

#include <numeric>
#include <optional>
#include <variant>
#include <vector>

#include "int8.h"

namespace oslo::decode {

struct LowRank {
  View a, b;  // (rank, in_features) and (out_features, rank)
  float scale;
  int adapter;  // it applies to the rows that have this number, or to all if negative
};

struct Linear {
  View weight, bias;       // (out_features, in_features), stored by rows or by columns; and (out_features)
  const Int8Matrix* int8;  // read in place of the weight, if there is one
  std::vector<LowRank> updates;
  int64_t first_output, all_outputs;  // unless zero, the tensor ranks each compute some of so many, and gather them

  int64_t outputs() const { return all_outputs ? all_outputs : weight.rows; }
  int64_t inputs() const { return weight.cols; }
};

struct Norm {
  View weight, bias;  // each has a number for each feature that is normalized together, or for each head's too
  float eps;
  bool is_centered, adds_one;
};

struct Rotary {
  int64_t columns_for_pair;  // 2 if the tables hold each angle twice
  int64_t angle_step;        // the angle of pair i is in column i * angle_step
  bool is_interleaved, is_reversed;
  bool is_optional;  // a call without tables turns nothing

  int64_t pairs(const View& table) const { return table.cols / columns_for_pair; }
};

struct Attention {
  std::vector<Linear> inputs;  // side by side they give all the heads
  Linear out;
  int64_t heads, kv_heads, head_dim;
  // Among the heads of `inputs`: each query head's, and unless another branch stores them each key's and each value's.
  std::vector<int64_t> places;
  std::vector<int64_t> gates;  // likewise for each query head, if it has a gate
  float scale, clip, softcap;  // zero means no clip, and no cap
  std::optional<Norm> query_norm, key_norm, value_norm, inner_norm;
  bool norms_all_heads, norms_after_rotary;
  std::optional<Rotary> rotary;
  View sinks;

  bool has_keys() const { return int64_t(places.size()) > heads; }
};

// A head's query and key have `own_dim` features that come from the latent, and then those that all the heads share.
struct LatentAttention {
  std::vector<Linear> inputs;  // side by side they give the queries or their latent, the latent, and the shared key
  std::optional<Norm> query_norm;
  std::optional<Linear> query_up;
  Norm latent_norm;
  Linear out;
  int64_t heads, own_dim, shared_dim, latent_dim, value_dim;
  float scale;
  std::optional<Rotary> rotary;  // of the shared features
  bool sorts_pairs;              // they are neighbours, and are put in two halves before they turn
};

// Some neighbouring outputs of a recurrence's layers.
struct Columns {
  int64_t source;  // zero for `inputs`, and otherwise one more than the place in `later`
  int64_t first, count;
};

// For a tensor rank that computes a part of its one group's features, each of which has `group_dim` in all.
struct SharedGroup {
  int64_t groups, group, first_feature;  // of all ranks; its own; and the first of its part
};

// The sections are, for a convolution: two factors and the gate; for the delta rule: q, k, v, a, b and the gate; and
// for the selective scan: x, B, C, dt and the gate. See oslo/mixers.
struct Recurrence {
  enum Rule { kConvolution, kDeltaRule, kSelectiveScan };
  enum Gate { kSilu, kSigmoid, kNothing };

  Rule rule;
  float input_scale;
  std::vector<Linear> inputs;
  std::vector<Linear> later;   // in turn they read the last outputs of `inputs`
  View scales;                 // of the first outputs of `inputs`
  std::vector<Columns> order;  // end to end they are the sections
  std::vector<int64_t> sizes;  // of the sections
  View conv, conv_bias;        // (channels, taps) and (channels)
  int64_t heads, groups, head_dim, group_dim;
  std::optional<SharedGroup> shared_group;
  View log_rate, bias, skip;    // (heads), but the bias is as wide as its section
  float most_beta;              // of the delta rule
  float lowest_log_decay;       // unless zero, the delta rule's is this times sigmoid(rate * (a + bias))
  float least_step, most_step;  // of the scan's dt in a prompt
  Gate gate;
  std::optional<Norm> norm;
  int64_t norm_size;
  bool gates_first;
  int64_t norm_groups, norm_group;  // unless zero, so many groups are divided among the ranks, and this one is here
  Linear out;

  int64_t start_of(size_t section) const { return std::accumulate(sizes.begin(), sizes.begin() + section, int64_t{}); }
};

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gating {
  bool is_interleaved;  // the gate's features and up's alternate. Otherwise the gate's come first
  float limit, up_offset;
  float sharpness;  // unless zero, the activation is gate * sigmoid(sharpness * gate)
};

struct Mlp {
  std::vector<Linear> columns;
  Linear down;
  int activation;
  std::optional<Gating> gating;
  std::optional<Norm> inner_norm;
  bool takes_factor;  // it multiplies the activation by its block's part of the call's `factors`
};

struct Router {
  Linear scores;
  float logit_scale;
  View selection_bias, expert_scales;
  int top_k;
  bool is_sigmoid, normalizes;
  float eps, scale;
  int groups, top_groups;  // it chooses within the best of so many groups,
  int best_of_group;       // which rank by the sum of so many of their experts
  int64_t first_expert;    // of those that this rank holds
};

// from_latent(experts(to_latent(x))) + sigmoid(shared_gate(x)) * shared(x)
struct Mixture {
  Router router;
  std::vector<Mlp> experts;
  std::optional<Mlp> shared;
  std::optional<Linear> shared_gate, to_latent, from_latent;
  bool sums_latents;  // over the tensor ranks, before `from_latent`
};

// Each kind has its `read_body` case in binding.cpp, its `check_body` in checks.cpp and its `run_body` in pass.h.
using BranchBody = std::variant<Attention, LatentAttention, Recurrence, Mlp, Mixture>;

// With x the branch's input, its body's output y becomes
// norm_of_body(y) + norm_after(the experts' output for norm_before(x), chosen by router_norm(x))
struct ExpertsBeside {
  Mixture mixture;
  Norm norm_of_body, router_norm, norm_before, norm_after;
  bool is_partial;
};

// stream = norm_of_sum(stream + multiplier * norm_after(body(norm_before(input))))
struct Branch {
  BranchBody body;
  std::optional<Norm> norm_before, norm_after, norm_of_sum;
  float multiplier;
  bool is_partial;   // the body gives this rank's part of a sum over the tensor ranks
  bool is_parallel;  // its input is that of the branch before it, and not the stream as that one leaves it
  std::optional<ExpertsBeside> beside;
};

struct Block {
  std::vector<Branch> branches;
  View output_scale;  // one number
};

// logits = softcap * tanh(scale * layer(norm(x)) / softcap)
struct Head {
  std::optional<Norm> norm;
  Linear layer;
  float scale, softcap;
  int64_t first_token;  // of those that this rank holds
  bool is_partial;      // other tensor ranks hold other tokens
};

}  // namespace oslo::decode
