// Activations and the soft cap. Include it after the device's `Real`, `splat`, `exponential` and `reciprocal`:
// a Real is a vector on the CPU and a float on CUDA.
#pragma once

#include "view.h"

namespace oslo {

struct Point {
  Real value, slope;
};

OSLO_DEVICE Real magnitude(Real x) { return x < 0.f ? -x : x; }

// x * sigmoid(u), given u and du/dx.
OSLO_DEVICE Point times_sigmoid(Real x, Real u, Real du) {
  const Real s = u < -60.f ? Real{} : reciprocal(1.f + exponential(-u));
  return {x * s, s + x * s * (1.f - s) * du};
}

struct Gelu {
  // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun (error under 1e-7).
  OSLO_DEVICE static Point at(Real x) {
    const Real bell = exponential(-0.5f * x * x);
    const Real t = reciprocal(1.f + 0.3275911f * 0.70710678f * magnitude(x));
    const Real series =
        t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
    const Real tail = series * bell;
    const Real cdf = x < 0.f ? tail : 1.f - tail;
    return {x * cdf, cdf + x * bell * 0.39894228f};
  }
};

struct GeluTanh {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  OSLO_DEVICE static Point at(Real x) {
    constexpr float kLinear = 2 * 0.7978845608f, kCubic = kLinear * 0.044715f;
    const Real square = x * x;
    return times_sigmoid(x, x * (kLinear + kCubic * square), kLinear + 3 * kCubic * square);
  }
};

struct Silu {
  OSLO_DEVICE static Point at(Real x) { return times_sigmoid(x, x, splat(1)); }
};

struct Relu {
  OSLO_DEVICE static Point at(Real x) { return {x <= 0.f ? Real{} : x, x <= 0.f ? Real{} : splat(1)}; }
};

struct ReluSquared {
  OSLO_DEVICE static Point at(Real x) {
    const Real positive = x <= 0.f ? Real{} : x;
    return {positive * positive, 2.f * positive};
  }
};

// Calls body with the activation of that number in oslo/kernels/activation.py.
template <class Body>
void with_activation(int activation, Body body) {
  switch (activation) {
    case 0: return body(Gelu{});
    case 1: return body(GeluTanh{});
    case 2: return body(Silu{});
    case 3: return body(Relu{});
    case 4: return body(ReluSquared{});
  }
}

// cap * tanh(x / cap), or x itself when the cap is zero.
OSLO_DEVICE Point capped(Real x, float cap) {
  if (cap == 0) return {x, splat(1)};
  const Real u = x * (1 / cap), square = u * u, decay = exponential(-2.f * magnitude(u));
  const Real far = (1.f - decay) * reciprocal(1.f + decay);
  // Near zero 1 - decay cancels, and the Taylor series takes over.
  const Real near = u + u * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  const Real tanh = square < 0.0625f ? near : (u < 0.f ? -far : far);
  return {cap * tanh, 1.f - tanh * tanh};
}

}  // namespace oslo
