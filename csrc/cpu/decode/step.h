// One new token in each of a few rows, through some blocks and perhaps the head, in one parallel region.
#pragma once

#include "../channel.h"
#include "linear.h"

namespace oslo::decode {

// What one attention branch reads and writes besides its weights. It may serve for several tokens in a row.
struct Context {
  // (rows, kv_heads, capacity, head_dim). A paged cache has one row, whose tokens are the slots.
  View keys, values;
  int64_t dropped;  // the tokens that a row has seen before the first in the cache
  int64_t window;   // the most keys that a query sees, or zero
  int64_t tables;   // which of the call's it takes for RoPE
};

struct Tables {
  View cos, sin;  // (rows or 1, steps, width)
};

struct Call {
  View x;     // (rows, hidden_size)
  View mask;  // (rows or 1, heads or 1, 1, seen or more), bool or added to the scores, from token `first_masked` on
  int64_t first_masked;
  View slots;     // for a paged cache, (rows, seen): each token's, after zeros for padding
  View adapters;  // (rows)
  int64_t seen;   // tokens in a row, with the new one and with padding
  std::vector<Tables> tables;
  int64_t step;  // the row of those tables
};

// The first token that is both in the cache and in the window of the last of `seen`.
inline int64_t first_visible(const Attention& attention, const Context& context, int64_t seen) {
  int64_t first = context.dropped;
  for (int64_t window : {attention.window, context.window})
    if (window) first = std::max(first, seen - window);
  return first;
}

// y = the norm of x, over `width` features. `offset` is the place of the first among the norm's weights.
void normalize(const Norm& norm, const float* x, int64_t width, float* y, int64_t offset = 0);

// What the branches of one call share, on one thread.
struct Pass {
  const Call& call;
  const Context* next_context;  // each attention branch takes one, in order
};

// The bodies of branches. Each returns shared rows, and on tensor ranks partial sums.
Rows run_body(Worker& worker, const Attention& attention, Pass& pass, Input input);
Rows run_body(Worker& worker, const Mlp& mlp, Pass& pass, Input input);
Rows run_body(Worker& worker, const Mixture& mixture, Pass& pass, Input input);

// Each output may be absent.
struct Outputs {
  View hidden;  // (rows, hidden_size), after the last block
  View logits;  // (rows, this rank's tokens)
  View tokens;  // (rows): the first of the largest logits, over all ranks
};

// The arguments must have passed `check_call`. `channel` is needed if anything is partial.
// There is a context for each attention branch.
void run(const std::vector<Block>& blocks, const Head* head, Channel* channel, const std::vector<Context>& contexts,
         const Call& call, const Outputs& outputs);

// These throw std::invalid_argument unless the step would stay inside every tensor.
void check_model(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size);
void check_call(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size,
                const std::vector<Context>& contexts, const Call& call, const Outputs& outputs);

}  // namespace oslo::decode
