// The optimizers' update rules, one element at a time. Backends only move state to and from floats.
#pragma once

#include "format/portable.h"

namespace bnb {

// LAMB is Adam, and LARS is momentum, with max_unorm set.
enum class Rule : int32_t { kAdam, kAdemamix, kLion, kMomentum, kRmsprop, kAdagrad };

BNB_CONSTANT int kStateBlock = 256;

// The moments of a rule, in order. The last of two or three is state2; the others are state1.
BNB_FORMAT constexpr int moment_count(Rule rule) { return rule == Rule::kAdemamix ? 3 : rule == Rule::kAdam ? 2 : 1; }
BNB_FORMAT constexpr bool is_state2(Rule rule, int moment) { return moment > 0 && moment == moment_count(rule) - 1; }
// The entries that come before a moment's own, in its state or its absmax, when each moment has `size` of them.
BNB_FORMAT constexpr int64_t moment_start(Rule rule, int moment, int64_t size) {
  return is_state2(rule, moment) ? 0 : moment * size;
}
BNB_FORMAT constexpr bool can_clip(Rule rule) { return rule == Rule::kAdam || rule == Rule::kMomentum; }

struct Settings {
  float lr;
  float beta1;  // also momentum, and RMSprop's alpha
  float beta2;  // also momentum's dampening
  float beta3;
  float alpha;
  float eps;
  float weight_decay;
  float t_alpha;  // steps of warm-up, or 0
  float t_beta3;
  float grad_scale;
  float max_unorm;  // 0 for no clipping
  bool nesterov;
  bool bias_correction;
  bool coupled;  // Adam adds the decay to the gradient, as the one-moment rules but Lion always do
  bool skip_zeros;
  bool stochastic;
  uint32_t seed;
};

// What is the same for every element of a tensor in one step.
struct Coefficients {
  float lr;  // times the clipping factor, once that is known
  float beta1;
  float beta2;
  float beta3;
  float alpha;
  float eps;
  float grad_scale;
  float coupled_decay;
  float shrink;        // what decoupled decay multiplies by
  float unbias1;       // 1 / (1 - beta1^t)
  float unbias2;       // 1 / sqrt(1 - beta2^t)
  float grad_weight;   // in momentum
  float step_of_grad;  // momentum's step is a mix of the gradient and the moment
  float step_of_moment;
  float skipped;  // a gradient equal to this changes nothing: 0, or NaN
  uint32_t random_key;
};

BNB_FORMAT uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x9e3779b1U;
  bits = (bits ^ bits >> 15) * 0x85ebca6bU;
  return bits ^ bits >> 16;
}

// `step` counts from 1.
BNB_FORMAT Coefficients coefficients_for(Rule rule, const BNB_ARGUMENT Settings& s, float lr, int64_t step,
                                         uint32_t stream) {
  const auto t = float(step);
  const bool coupled = rule == Rule::kAdam ? s.coupled : rule != Rule::kAdemamix && rule != Rule::kLion;
  Coefficients c{};
  c.lr = lr;
  c.beta1 = s.beta1;
  c.beta2 = s.beta2;
  c.beta3 = s.beta3;
  c.alpha = s.alpha;
  c.eps = s.eps;
  c.grad_scale = s.grad_scale;
  c.coupled_decay = coupled ? s.weight_decay : 0.0F;
  c.shrink = coupled ? 1.0F : 1 - lr * s.weight_decay;
  c.skipped = s.skip_zeros ? 0.0F : not_a_number();
  c.random_key = scramble(scramble(scramble(s.seed) + stream) + uint32_t(step));
  if (moment_count(rule) > 1) {
    c.unbias1 = s.bias_correction ? 1 / (1 - powf(s.beta1, t)) : 1.0F;
    c.unbias2 = s.bias_correction ? 1 / sqrtf(1 - powf(s.beta2, t)) : 1.0F;
  }
  if (rule == Rule::kAdemamix && t < s.t_alpha) c.alpha *= t / s.t_alpha;
  if (rule == Rule::kAdemamix && s.t_beta3 > 0) {
    const float share = t / s.t_beta3;
    if (share < 1) c.beta3 = fminf(s.beta3, expf(1 / ((1 - share) / logf(s.beta1) + share / logf(s.beta3))));
  }
  if (rule == Rule::kMomentum) {
    c.beta1 = step == 1 ? 0.0F : s.beta1;
    c.grad_weight = step == 1 ? 1.0F : 1 - s.beta2;
    c.step_of_grad = s.nesterov ? 1.0F : 0.0F;
    c.step_of_moment = s.nesterov ? s.beta1 : 1.0F;
  }
  return c;
}

// top / (scale * sqrt(square) + eps). A GPU's approximate units are within 2 ulp, and several times faster.
BNB_FORMAT float over_root(float top, float square, float scale, float eps) {
#ifdef __CUDA_ARCH__
  float root;
  float reciprocal;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(square));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale * root + eps));
  return top * reciprocal;
#else
  return top / (scale * sqrtf(square) + eps);
#endif
}

// Updates the moments, and returns the direction that the parameter moves against.
template <Rule kRule>
BNB_FORMAT float advance(const BNB_THREAD Coefficients& c, float g, BNB_THREAD float (&moments)[moment_count(kRule)]) {
  BNB_THREAD float& m = moments[0];
  if constexpr (kRule == Rule::kLion) {
    const float mix = c.beta1 * m + (1 - c.beta1) * g;
    m = c.beta2 * m + (1 - c.beta2) * g;
    return mix > 0 ? 1.0F : mix < 0 ? -1.0F : mix;
  } else if constexpr (kRule == Rule::kMomentum) {
    m = c.beta1 * m + c.grad_weight * g;
    return c.step_of_moment * m + c.step_of_grad * g;
  } else if constexpr (moment_count(kRule) == 1) {
    m = kRule == Rule::kRmsprop ? c.beta1 * m + (1 - c.beta1) * g * g : m + g * g;
    return over_root(g, m, 1, c.eps);
  } else {
    BNB_THREAD float& v = moments[moment_count(kRule) - 1];
    m = c.beta1 * m + (1 - c.beta1) * g;
    v = c.beta2 * v + (1 - c.beta2) * g * g;
    if constexpr (kRule == Rule::kAdam) return over_root(c.unbias1 * m, v, c.unbias2, c.eps);
    moments[1] = c.beta3 * moments[1] + (1 - c.beta3) * g;
    return over_root(c.unbias1 * m + c.alpha * moments[1], v, c.unbias2, c.eps);
  }
}

// Returns the new parameter.
template <Rule kRule>
BNB_FORMAT float update(const BNB_THREAD Coefficients& c, float p, float grad,
                        BNB_THREAD float (&moments)[moment_count(kRule)]) {
  const float move = rounded_product(c.lr, advance<kRule>(c, grad * c.grad_scale + c.coupled_decay * p, moments));
  return kRule == Rule::kLion ? p * c.shrink - move : (p - move) * c.shrink;
}

// One bad gradient would ruin the scale of a whole block of 8-bit state. Adam's family drops that element's state.
BNB_FORMAT constexpr bool drops_bad_gradients(Rule rule, bool quantized) { return quantized && moment_count(rule) > 1; }

template <Rule kRule, bool kQuantized>
BNB_FORMAT bool is_dropped(float g) {
  return drops_bad_gradients(kRule, kQuantized) && !(fabsf(g) <= 0x1.fffffep127F);
}

// `update`, unless the element is dropped or skipped.
template <Rule kRule, bool kQuantized>
BNB_FORMAT float guarded_update(const BNB_THREAD Coefficients& c, float p, float grad,
                                BNB_THREAD float (&moments)[moment_count(kRule)]) {
  float advanced[moment_count(kRule)];
  for (int i = 0; i < moment_count(kRule); ++i) advanced[i] = moments[i];
  const float moved = update<kRule>(c, p, grad, advanced);
  const bool dropped = is_dropped<kRule, kQuantized>(grad);
  const bool skipped = grad == c.skipped;
  for (int i = 0; i < moment_count(kRule); ++i) moments[i] = dropped ? 0.0F : skipped ? moments[i] : advanced[i];
  return dropped || skipped ? p : moved;
}

// The direction whose norm is clipped. LARS leaves the decay out of it.
template <Rule kRule, bool kQuantized>
BNB_FORMAT float clipped_direction(const BNB_THREAD Coefficients& c, float p, float grad,
                                   BNB_THREAD float (&moments)[moment_count(kRule)]) {
  const float g = grad * c.grad_scale;
  const float direction = advance<kRule>(c, kRule == Rule::kAdam ? g + c.coupled_decay * p : g, moments);
  return is_dropped<kRule, kQuantized>(grad) || grad == c.skipped ? 0.0F : direction;
}

BNB_FORMAT float clipping_factor(float max_unorm, float parameter_squares, float direction_squares) {
  const float limit = max_unorm * sqrtf(parameter_squares);
  const float norm = sqrtf(direction_squares);
  return norm > limit ? limit / norm : 1.0F;
}

// What is looked up in the map. In state1 a negative value never becomes zero: it keeps `least_negative`'s code.
BNB_FORMAT float state_to_encode(float value, float reciprocal, float least_negative) {
  const float unit = value * reciprocal;
  return value < 0 ? (unit < least_negative ? unit : least_negative) : unit;
}
BNB_CONSTANT int kLeastNegativeCode = 126;

// A value that is exact in bf16, and whose expectation is the given one. Infinities and NaN stay what they are.
BNB_FORMAT float round_stochastically(float value, uint32_t random_key, int64_t element) {
  const uint32_t noise = scramble(uint32_t(element) + random_key) >> 16;
  return fabsf(value) <= 0x1.fep127F ? float_of((bits_of(value) + noise) & 0xffff0000U) : value;
}

#ifndef __METAL_VERSION__
// Calls `body.template operator()<kRule>()`.
template <class Body>
static inline void with_rule(Rule rule, const Body& body) {
  switch (rule) {
    case Rule::kAdam:
      return body.template operator()<Rule::kAdam>();
    case Rule::kAdemamix:
      return body.template operator()<Rule::kAdemamix>();
    case Rule::kLion:
      return body.template operator()<Rule::kLion>();
    case Rule::kMomentum:
      return body.template operator()<Rule::kMomentum>();
    case Rule::kRmsprop:
      return body.template operator()<Rule::kRmsprop>();
    case Rule::kAdagrad:
      return body.template operator()<Rule::kAdagrad>();
  }
}
#endif

}  // namespace bnb
