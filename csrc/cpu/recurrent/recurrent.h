// The kernels of oslo/kernels/recurrent, whose docstrings have the formulas and shapes.
//
// A number for each token and head is fp32, (batch, length, heads, 1). `starts`, states and their gradients may be
// absent. States are fp32 and contiguous.
#pragma once

#include "../../common/view.h"

namespace oslo::recurrent {

// The heads that share keys are cut into `parts`, each of which one thread takes through a whole row. `dq` and `dk`
// have a head for each part, which leaves a sum to the caller.
void delta_rule_forward(View q, View k, View v, View log_decay, View beta, View starts, View state, View out,
                        View last_state, int parts);
void delta_rule_backward(View dout, View dlast_state, View q, View k, View v, View log_decay, View beta, View starts,
                         View state, View dq, View dk, View dv, View dlog_decay, View dbeta, View dstate, int parts);

// The same holds for `db` and `dc`. `log_decay` is dt * A. `skip` is D in fp32, and `dskip` is (batch, heads).
void selective_scan_forward(View x, View dt, View log_decay, View b, View c, View skip, View starts, View state,
                            View out, View last_state, int parts);
void selective_scan_backward(View dout, View dlast_state, View x, View dt, View log_decay, View b, View c, View skip,
                             View starts, View state, View dx, View ddt, View dlog_decay, View db, View dc, View dskip,
                             View dstate, int parts);

// The gate's activation is SiLU or else the sigmoid. `dweight` is fp32, (threads, features).
void gated_norm_forward(View x, View gate, View weight, View out, float eps, int group_size, bool gates_first,
                        bool is_silu);
void gated_norm_backward(View dout, View x, View gate, View weight, View dx, View dgate, View dweight, float eps,
                         int group_size, bool gates_first, bool is_silu);

inline bool is_start(const View& starts, int64_t batch, int64_t token) {
  return starts && starts.at<bool>(0, 0, batch)[token * starts.stride[3]];
}

}  // namespace oslo::recurrent
