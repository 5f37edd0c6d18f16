// Some new tokens, each a row, through some blocks and perhaps the head, in one parallel region.
#pragma once

#include "../channel.h"
#include "cached_attention.h"
#include "linear.h"

namespace oslo::decode {

// What one attention branch reads and writes besides its weights.
struct KeyContext {
  View keys, values;  // as in `CachedAttention`
  int64_t dropped;    // the tokens that a row has seen before the first in a cache that is not paged
  int64_t window;     // the most keys that a query sees, or zero
  int64_t tables;     // which of the call's it takes for RoPE
  int64_t pool;       // which of a flat batch's tables of pages
  View expansion;     // of latent attention: (heads * (own_dim + value_dim), latent_dim)
};

// What one recurrence keeps. A slot is a row, except in a flat batch.
struct StateContext {
  View inputs;     // (slots, taps, channels), with any strides: the convolution's last, oldest first
  View recurrent;  // (slots, heads, a head's matrix)
};

// One for each branch of that kind, in order. They may serve for many calls.
struct Contexts {
  std::vector<KeyContext> keys;
  std::vector<StateContext> states;
};

struct Tables {
  View cos, sin;  // (rows or 1, steps, width), or for a flat batch (1, rows, width)
};

// The rows of a flat batch, in which a request's tokens are neighbours. See oslo/mixers/flat.
struct FlatRows {
  View chunks, positions;            // (rows)
  std::vector<View> pages;           // by pool: (chunks, any)
  View slots, snapshots, is_answer;  // (rows), if there are recurrences

  static int64_t at(const View& numbers, int64_t row) { return numbers.row<int64_t>(0)[row]; }
};

struct Call {
  View x;  // (rows, hidden_size)
  std::vector<Tables> tables;
  View adapters;  // (rows)
  View factors;   // (rows, blocks, width)
  View wanted;    // the rows that the head computes, if not all
  bool is_autocast;
  std::optional<FlatRows> flat;
  // The rest is for rows that are one token each of as many sequences.
  View mask;  // (rows or 1, heads or 1, 1, seen or more), bool or added to the scores, from token `first_masked` on
  int64_t first_masked;
  int64_t seen;  // tokens in a sequence, with the new one and with padding
  int64_t step;  // the row of the tables

  Reach reach(const KeyContext& context, int64_t row) const {
    const int64_t end = flat ? flat->at(flat->positions, row) + 1 : seen;
    const int64_t begin = std::max(context.dropped, context.window ? end - context.window : 0);
    const int64_t* table = flat ? flat->pages[context.pool].row<int64_t>(flat->at(flat->chunks, row)) : nullptr;
    return {begin, end, context.dropped, table};
  }
};

// Each output may be absent.
struct Outputs {
  View hidden;  // (rows, hidden_size), after the last block
  View logits;  // (wanted rows, this rank's tokens)
  View tokens;  // (wanted rows): the first of the largest logits, over all ranks
};

// The arguments must have passed `check_call`. `channel` is needed if anything is partial.
void run(const std::vector<Block>& blocks, const Head* head, Channel* channel, const Contexts& contexts,
         const Call& call, const Outputs& outputs);

// These throw std::invalid_argument unless the step would stay inside every tensor.
void check_model(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size);
void check_call(const std::vector<Block>& blocks, const Head* head, int64_t hidden_size, const Contexts& contexts,
                const Call& call, const Outputs& outputs);

}  // namespace oslo::decode
