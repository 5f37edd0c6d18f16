// The terms of divergence.h's kernels at one column. Include it after what formulas.h needs, and `logarithm`.
#pragma once

#include "divergence.h"
#include "formulas.h"

namespace oslo {

// Its exponential is zero, and unlike -inf it can be multiplied by that zero.
constexpr float kLowestExponent = -1e4f;

struct LogProbs {
  Real p, q;
  Real slope;  // of the student's cap
};

struct DivergenceTerms {
  Real student, teacher, entropy;
};

struct DivergenceSettings {
  float beta, cap, teacher_cap;
};

struct DivergenceRow {
  DivergenceSettings settings;
  float top, log_sum, teacher_top, teacher_log_sum;

  OSLO_DEVICE DivergenceRow(DivergenceSettings given, const float* norms)
      : settings(given), top(norms[0]), log_sum(norms[1]), teacher_top(norms[2]), teacher_log_sum(norms[3]) {}

  OSLO_DEVICE LogProbs log_probs(Real student, Real teacher) const {
    const Point logit = capped(student, settings.cap);
    const Real teacher_logit = capped(teacher, settings.teacher_cap).value;
    return {floored(logit.value - top - log_sum), floored(teacher_logit - teacher_top - teacher_log_sum), logit.slope};
  }

  OSLO_DEVICE DivergenceTerms terms(LogProbs log) const {
    const Real p = exponential(log.p), log_ratio = over_mixture(log);
    const Real teacher = settings.beta == 1 ? Real{} : exponential(log.q) * (log_ratio - (log.p - log.q));
    return {p * log_ratio, teacher, -p * log.p};
  }

  OSLO_DEVICE Real gradient(LogProbs log, float mean, float scale) const {
    const Real p = exponential(log.p);
    return (settings.beta == 0 ? p - exponential(log.q) : p * (over_mixture(log) - mean)) * (scale * log.slope);
  }

 private:
  OSLO_DEVICE static Real floored(Real x) { return x < kLowestExponent ? splat(kLowestExponent) : x; }

  // log(p / m). The mixture is taken relative to the larger of p and q, so that nothing overflows.
  OSLO_DEVICE Real over_mixture(LogProbs log) const {
    const float beta = settings.beta;
    const Real gap = log.p - log.q;
    if (beta == 0) return Real{};
    if (beta == 1) return gap;
    const Real smaller = exponential(-magnitude(gap));
    const Real mixture = gap < 0.f ? beta + (1 - beta) * smaller : (1 - beta) + beta * smaller;
    return (gap < 0.f ? gap : Real{}) - logarithm(mixture);
  }
};

}  // namespace oslo
