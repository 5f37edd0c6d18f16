// The kernels that only the CPU has. On CUDA, cuBLAS and PyTorch's flash attention do their work.
#pragma once

#include <vector>

#include "../common/view.h"

namespace oslo {

inline bool has_plain_rows(const View& view) { return view.cols == 1 || view.stride[3] == 1; }
inline bool is_operand(const View& view) {
  return has_plain_rows(view) || ((view.pitch == 1 || view.rows == 1) && view.stride[3]);
}

// out = a b' + bias, plus what `out` holds if `adds`. a: (m, depth); b: (n, depth); either may be stored transposed.
void matmul(View a, View b, View bias, View out, bool adds);

// The same, without `adds`, for a few rows and several `bs` side by side. It checks its own arguments, since that
// would take Python longer than the product takes. Returns false, having done nothing, if they do not fit.
bool matvec(View a, const std::vector<View>& bs, View bias, View out);

// In a grouped product, group g has the rows up to ends[g] that no earlier group has. `ends` is int64, (groups). No
// tensor may be empty, though a group may.
// out[rows of g] = a[rows of g] bs[g]' + biases[g]. bs: (groups, n, depth), which may be stored transposed; `biases` is
// fp32.
void grouped_matmul(View a, View bs, View biases, View ends, View out);
// outs[g] = a[rows of g]' b[rows of g], the gradient of such a product's weights.
void grouped_outer(View a, View b, View ends, View outs);

// out = table[code] * its block's scale. A byte of `codes` has two, and a block is a multiple of 16 values.
void widen_four_bits(View codes, View scales, View table, View out);

// out = dropout(softmax(masked(q k' * scale + bias))) v. The inputs are (batch, heads, length, width), and `k` and `v` may
// have fewer heads than `q`. `out` and all gradients are (batch, length, heads, width). masking.h defines the mask.
// With a `cap` other than zero, a score counts as cap * tanh(score / cap). `sinks` is fp32, (heads): for each head, one
// more logit in the softmax. `bias` has the type of `q`, and is (batch or 1, heads, queries, keys).
void attention_forward(View q, View k, View v, View mask, View bias, View sinks, View seed, View out, float scale,
                       float cap, bool is_causal, int window, double p);
// `dk` and `dv` have the heads of `k`, or those of `q`: that gives more threads work, and leaves a sum to the caller.
// `dsinks` is fp32, (batch, heads). `dbias` is fp32, with the shape of `bias`, and is added to.
void attention_backward(View dout, View q, View k, View v, View mask, View bias, View sinks, View seed, View dq, View dk,
                        View dv, View dbias, View dsinks, float scale, float cap, bool is_causal, int window, double p);

}  // namespace oslo
