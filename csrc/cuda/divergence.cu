// A student's divergence from a teacher in two halves, between which ranks pool their sums over the vocabulary.
#include "pack.h"

namespace oslo {
OSLO_DEVICE float logarithm(float x) { return logf(x); }
}  // namespace oslo

// After the scalars that it computes on.
#include "../common/divergence_formulas.h"

namespace oslo {
namespace {

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    add_terms(View student, View teacher, View norms, View sums, DivergenceSettings settings) {
  for_rows(student, [&](int64_t row) {
    const DivergenceRow formulas(settings, norms.row<float>(row));
    DivergenceTerms total{};
    for_packs(student.cols, [&](Columns columns) {
      const Pack logits = load(student.row<T>(row), columns);
      const Pack teacher_logits = load_any(teacher, columns, row * teacher.pitch);
      OSLO_EACH(lane) if (lane < columns.count) {
        const DivergenceTerms terms = formulas.terms(formulas.log_probs(logits[lane], teacher_logits[lane]));
        total.student += terms.student;
        total.teacher += terms.teacher;
        total.entropy += terms.entropy;
      }
    });
    const Pack pooled{{block_sum(total.student), block_sum(total.teacher), block_sum(total.entropy)}};
    if (threadIdx.x == 0) store(sums.row<float>(row), {0, 3}, pooled);
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    write_gradient(View teacher, View norms, View factors, View student, DivergenceSettings settings) {
  for_rows(student, [&](int64_t row) {
    const DivergenceRow formulas(settings, norms.row<float>(row));
    const float mean = factors.row<float>(row)[0], scale = factors.row<float>(row)[1];
    for_packs(student.cols, [&](Columns columns) {
      Pack v = load(student.row<T>(row), columns);
      const Pack teacher_logits = load_any(teacher, columns, row * teacher.pitch);
      OSLO_EACH(lane) v[lane] = formulas.gradient(formulas.log_probs(v[lane], teacher_logits[lane]), mean, scale);
      store(student.row<T>(row), columns, v);
    });
  });
}

}  // namespace

void divergence_sums(View student, View teacher, View norms, View sums, float beta, float cap, float teacher_cap) {
  const DivergenceSettings settings{beta, cap, teacher_cap};
  with_type(student, [&](auto type) {
    launch(add_terms<decltype(type)>, by_rows(student), student, teacher, norms, sums, settings);
  });
}

void divergence_gradient(View teacher, View norms, View factors, View student, float beta, float cap,
                         float teacher_cap) {
  const DivergenceSettings settings{beta, cap, teacher_cap};
  with_type(student, [&](auto type) {
    launch(write_gradient<decltype(type)>, by_rows(student), teacher, norms, factors, student, settings);
  });
}

}  // namespace oslo
