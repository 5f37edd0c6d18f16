// The kernels that both the CPU and CUDA have. Each takes its inputs, then its outputs, then its settings.
//
// They trust their arguments: the wrappers in oslo/kernels check shapes, dtypes and strides. Rows are contiguous, and
// arithmetic is in fp32 whatever the storage type. The gradient of a per-column parameter is written as partial sums,
// fp32 (runs, cols), for the caller to add up; that needs no atomics, so results repeat exactly.
// A `seed` is one int64 in host memory.
#pragma once

#include "view.h"

namespace oslo {

// y = norm(x): LayerNorm, or RMSNorm when `mean` is absent. `mean` and `rstd` are fp32, (rows).
// Given a `branch`, total = x + dropout(branch + branch_bias), and y = norm(total).
void norm_forward(View x, View weight, View bias, View branch, View branch_bias, View seed, View y, View total,
                  View mean, View rstd, float eps, double p);
// `x` is what was normalised. `dtotal` is the gradient that reaches it past the norm, and is added to `dx`.
// Without dropout, `dbranch` may be left out: it equals `dx`.
void norm_backward(View dy, View dtotal, View x, View weight, View mean, View rstd, View seed, View dx, View dbranch,
                   View dweight, View dbias, View dbranch_bias, double p);

// y = activation(x + bias). If `x` is twice as wide as `y`, its second half multiplies the result.
void activation_forward(View x, View bias, View y, int activation);
// Also computes `y` again if it is given, so that the forward pass need not keep it.
void activation_backward(View dy, View x, View bias, View dx, View dbias, View y, int activation);

// y = dropout(x + bias) + residual, where `bias` and `residual` are optional. `residual` has the dtype of `y`.
void dropout_forward(View x, View bias, View residual, View seed, View y, double p);
void dropout_backward(View dy, View seed, View dx, View dbias, double p);

// x and y: (batch, length, heads, width); cos and sin: (batch, length, pairs). Turns the first 2 * pairs features of
// the first `turned_heads` heads, and copies the rest. The gradient is the same kernel with `is_inverse`.
void rotary(View x, View cos, View sin, View y, int turned_heads, bool is_interleaved, bool is_inverse);

// y = softmax(masked(x * scale)); x, mask and y: (batch, heads, queries, keys). masking.h defines the mask.
void softmax_forward(View x, View mask, View y, float scale, bool is_causal, int window);
void softmax_backward(View dy, View y, View dx, float scale, bool is_causal, int window);

// `targets` is int64, (rows): a column, or any other number when the target is in another rank's columns.
// `stats` is fp32, (rows, 4): the largest logit, the sum of exp(logit - largest), the target's logit, the logits' sum.
// With a `cap` other than zero, a logit counts as cap * tanh(logit / cap).
void cross_entropy_stats(View logits, View targets, View stats, float cap);
// Overwrites the logits with scale * (softmax - on_target * one_hot - on_all), times the cap's slope.
// `norms` is fp32, (rows, 3): the whole vocabulary's largest logit, its sum of exponentials, and the row's scale.
void cross_entropy_gradient(View targets, View norms, View logits, float on_target, float on_all, float cap);

// A token's rows among the experts'. `slots` is int64, (tokens, top_k): the row of each choice, or -1 if it has none.
// `weights` is fp32 and shaped alike; absent, they are ones. Rows that no slot names are neither read nor written.
// rows[slots[t][k]] = weights[t][k] * tokens[t]. Given `others`, dots[t][k] = tokens[t] . others[slots[t][k]].
void spread_rows(View tokens, View slots, View weights, View others, View rows, View dots);
// tokens[t] = the sum over k of weights[t][k] * rows[slots[t][k]].
void combine_rows(View rows, View slots, View weights, View tokens);

// `earlier` is the state as (batch, taps, channels), in the type of `x`. `filter` is fp32, (taps + 1, channels)
// flattened: the weights and then the bias. `dfilter` has a row for each thread or block.
void causal_conv_forward(View x, View filter, View starts, View earlier, View out, bool has_silu);
void causal_conv_backward(View dout, View x, View filter, View starts, View earlier, View dx, View dfilter,
                          bool has_silu);

// tokens: int64 (rows, length); scores: (rows, vocabulary). Sets to -inf each token that would repeat an n-gram.
void ngram_block(View tokens, View scores, int size);

}  // namespace oslo
