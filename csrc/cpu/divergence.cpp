// A student's divergence from a teacher in two halves, between which ranks pool their sums over the vocabulary.
#include "rows.h"

namespace oslo {

// Of a positive normal number. With x = f * 2^e and f near 1, log f = 2 atanh((f - 1) / (f + 1)).
OSLO_FUNCTION Vec logarithm(Vec x) {
  using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const Integers exponent = ((Integers)x - kRootOfHalf) >> 23;
  const Vec fraction = (Vec)((Bits)x - ((Bits)exponent << 23));
  const Vec z = (fraction - 1.f) * reciprocal(fraction + 1.f), square = z * z;
  const Vec series = 2.f + square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7 + square * (2.f / 9))));
  return z * series + __builtin_convertvector(exponent, Vec) * 0.693147181f;
}

}  // namespace oslo

// After the vectors that it computes on.
#include "../common/divergence_formulas.h"

namespace oslo {
namespace {

// Calls body(row, the student's logits, the teacher's) for each row.
template <class Body>
void for_both_rows(const View& student, const View& teacher, Body body) {
  with_type(student, [&](auto type) {
    with_type(teacher, [&](auto teacher_type) {
      for_rows(student, [=](int64_t row, int) {
        body(row, student.row<decltype(type)>(row), teacher.row<decltype(teacher_type)>(row));
      });
    });
  });
}

}  // namespace

void divergence_sums(View student, View teacher, View norms, View sums, float beta, float cap, float teacher_cap) {
  const int64_t cols = student.cols;
  for_both_rows(student, teacher, [=](int64_t row, const auto* logits, const auto* teacher_logits) {
    const DivergenceRow formulas({beta, cap, teacher_cap}, norms.row<float>(row));
    // In spans, since one fp32 total would lose a vocabulary's worth of tiny terms.
    constexpr int64_t kSpan = 1024;
    double totals[3] = {};
    for (int64_t start = 0; start < cols; start += kSpan) {
      DivergenceTerms span{};
      for_vectors(std::min(kSpan, cols - start), [&](int64_t i, int n) OSLO_INLINE {
        const DivergenceTerms terms =
            formulas.terms(formulas.log_probs(fetch(logits + start + i, n), fetch(teacher_logits + start + i, n)));
        span.student += first(n, terms.student);
        span.teacher += first(n, terms.teacher);
        span.entropy += first(n, terms.entropy);
      });
      totals[0] += sum(span.student);
      totals[1] += sum(span.teacher);
      totals[2] += sum(span.entropy);
    }
    std::copy_n(totals, 3, sums.row<float>(row));
  });
}

void divergence_gradient(View teacher, View norms, View factors, View student, float beta, float cap,
                         float teacher_cap) {
  const int64_t cols = student.cols;
  for_both_rows(student, teacher, [=](int64_t row, auto* logits, const auto* teacher_logits) {
    const DivergenceRow formulas({beta, cap, teacher_cap}, norms.row<float>(row));
    const float mean = factors.row<float>(row)[0], scale = factors.row<float>(row)[1];
    for_vectors(cols, [&](int64_t i, int n) OSLO_INLINE {
      const LogProbs log = formulas.log_probs(fetch(logits + i, n), fetch(teacher_logits + i, n));
      store(logits + i, n, formulas.gradient(log, mean, scale));
    });
  });
}

}  // namespace oslo
