// The divergence of a student's softmax p from a teacher's q, as oslo/kernels/divergence.py defines it for each `beta`.
// Both devices have these kernels, under the rules of kernels.h.
//
// `student` and `teacher` are logits of the same columns, and may differ in type. With a cap other than zero, a logit
// counts as cap * tanh(logit / cap). `norms` is fp32, (rows, 4): the whole vocabulary's largest logit and the log of
// its sum of exp(logit - largest), for the student and then for the teacher.
#pragma once

#include "view.h"

namespace oslo {

// `sums` is fp32, (rows, 3): these columns' terms of KL(p || m), of KL(q || m), and of the entropy of p.
void divergence_sums(View student, View teacher, View norms, View sums, float beta, float cap, float teacher_cap);
// Overwrites the student's logits with scale * (p - q) if beta is 0, and else with scale * p * (log(p / m) - mean),
// times the cap's slope. `factors` is fp32, (rows, 2): the mean, which is the whole KL(p || m), and the scale.
void divergence_gradient(View teacher, View norms, View factors, View student, float beta, float cap,
                         float teacher_cap);

}  // namespace oslo
