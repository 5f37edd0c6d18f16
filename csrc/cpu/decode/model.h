// A rank's blocks as the decoding step sees them. The formulas in oslo/families say what each part computes, and
// oslo/decoding/layout.py has these structs field for field. They point into the model's own parameters.
#pragma once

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

  int64_t outputs() const { return weight.rows; }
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

  int64_t pairs(const View& table) const { return table.cols / columns_for_pair; }
};

struct Attention {
  std::vector<Linear> inputs;  // side by side they give all the heads, and then the gate if there is one
  Linear out;
  int64_t heads, kv_heads, head_dim;
  std::vector<int64_t> places;  // of each query head, then each key head and value head, among the heads of `inputs`
  float scale, clip, softcap;   // zero means no clip, and no cap
  std::optional<Norm> query_norm, key_norm, inner_norm;
  bool norms_all_heads, norms_after_rotary, has_gate;
  std::optional<Rotary> rotary;
  View sinks;
  int64_t window;  // zero for none
};

struct Mlp {
  std::vector<Linear> columns;  // side by side they give the gate's features if it is gated, and then up's
  Linear down;
  int activation;
  bool is_gated;
  std::optional<Norm> inner_norm;
};

struct Router {
  Linear scores;
  View selection_bias;
  int top_k;
  bool is_sigmoid, normalizes;
  float scale;
  int64_t first_expert;  // of those that this rank holds
};

// experts(x) + sigmoid(shared_gate(x)) * shared(x)
struct Mixture {
  Router router;
  std::vector<Mlp> experts;
  std::optional<Mlp> shared;
  std::optional<Linear> shared_gate;
};

// Each kind has its `read_body` case in binding.cpp, its `check_body` in checks.cpp and its `run_body` in step.h.
using BranchBody = std::variant<Attention, Mlp, Mixture>;

// stream = norm_of_sum(stream + multiplier * norm_after(body(norm_before(input))))
struct Branch {
  BranchBody body;
  std::optional<Norm> norm_before, norm_after, norm_of_sum;
  float multiplier;
  bool is_partial;   // the body gives this rank's part of a sum over the tensor ranks
  bool is_parallel;  // its input is that of the branch before it, and not the stream as that one leaves it
};

using Block = std::vector<Branch>;

// logits = softcap * tanh(scale * layer(norm(x)) / softcap)
struct Head {
  std::optional<Norm> norm;
  Linear layer;
  float scale, softcap;
  int64_t first_token;  // of those that this rank holds
  bool is_partial;      // other tensor ranks hold other tokens
};

}  // namespace oslo::decode
