// One tensor's optimizer step. A task is one block of state, and a lane holds a run of it.
#include "metal/common.metal"

static_assert(kSpan == kStateBlock, "a SIMD group finds a block's absmax");

struct State {
  device uint8_t* values;  // or floats
  device float* absmax;
  const device float* map;
};

#define STEP_PARAMETERS                                                                                  \
  device Element *parameter, const device Element *grad, device uint8_t *state1, device uint8_t *state2, \
      device float *absmax1, device float *absmax2, const device float *map1, const device float *map2,  \
      const device int64_t *taken, const device float *lr, device float *squares, const constant StepArguments &args
#define STEP_OF(work)                                                                                               \
  Step {                                                                                                            \
    parameter, grad, {state1, absmax1, map1}, {state2, absmax2, map2}, work, args.count, TASK, lane, args.quantized \
  }

struct Step {
  device Element* parameter;
  const device Element* grad;
  State first;
  State second;
  Coefficients coefficients;
  int64_t count;
  int64_t block;
  uint lane;
  bool quantized;
};

static inline int64_t element_of(const thread Step& work, int i) { return work.block * kSpan + work.lane * kRun + i; }

static inline State state_of(const thread Step& work, Rule rule, int moment) {
  const State state = is_state2(rule, moment) ? work.second : work.first;
  return {state.values + moment_start(rule, moment, work.count) * (work.quantized ? 1 : 4),
          state.absmax + (work.quantized ? moment_start(rule, moment, ceil_div(work.count, kSpan)) : 0), state.map};
}

static inline float load_moment(const thread Step& work, State state, int64_t element) {
  if (!work.quantized) return reinterpret_cast<device float*>(state.values)[element];
  return state.map[state.values[element]] * state.absmax[work.block];
}

static inline void store_moment(const thread Step& work, State state, bool is_second,
                                const thread float (&values)[kRun]) {
  uint32_t largest = 0;
  for (int i = 0; i < kRun; ++i) largest = larger_magnitude(largest, values[i]);
  // Every lane has read the old absmax by now, since this depends on it.
  const float absmax = float_of(metal::simd_max(largest));
  if (work.quantized && work.lane == 0) state.absmax[work.block] = absmax;
  const float reciprocal = block_reciprocal(absmax, true);
  for (int i = 0; i < kRun && element_of(work, i) < work.count; ++i) {
    if (work.quantized) {
      const float unit =
          is_second ? values[i] * reciprocal : state_to_encode(values[i], reciprocal, state.map[kLeastNegativeCode]);
      state.values[element_of(work, i)] = uint8_t(code_in_map(state.map, unit));
    } else {
      reinterpret_cast<device float*>(state.values)[element_of(work, i)] = values[i];
    }
  }
}

template <Rule kRule>
static inline void measure(const thread Step& work, device float* squares) {
  float of_parameter = 0;
  float of_direction = 0;
  for (int i = 0; i < kRun && element_of(work, i) < work.count; ++i) {
    const int64_t element = element_of(work, i);
    float moments[moment_count(kRule)];
    for (int j = 0; j < moment_count(kRule); ++j) moments[j] = load_moment(work, state_of(work, kRule, j), element);
    const float p = widen(work.parameter[element]);
    const float g = widen(work.grad[element]);
    const float direction = work.quantized ? clipped_direction<kRule, true>(work.coefficients, p, g, moments)
                                           : clipped_direction<kRule, false>(work.coefficients, p, g, moments);
    of_parameter += p * p;
    of_direction += direction * direction;
  }
  of_parameter = metal::simd_sum(of_parameter);
  of_direction = metal::simd_sum(of_direction);
  if (work.lane < 2) squares[2 * work.block + work.lane] = work.lane == 0 ? of_parameter : of_direction;
}

template <Rule kRule>
static inline void apply(const thread Step& work, bool rounds_at_random) {
  float updated[moment_count(kRule)][kRun] = {};
  for (int i = 0; i < kRun && element_of(work, i) < work.count; ++i) {
    const int64_t element = element_of(work, i);
    float moments[moment_count(kRule)];
    for (int j = 0; j < moment_count(kRule); ++j) moments[j] = load_moment(work, state_of(work, kRule, j), element);
    const float g = widen(work.grad[element]);
    float p = widen(work.parameter[element]);
    p = work.quantized ? guarded_update<kRule, true>(work.coefficients, p, g, moments)
                       : guarded_update<kRule, false>(work.coefficients, p, g, moments);
    work.parameter[element] =
        narrow(rounds_at_random ? round_stochastically(p, work.coefficients.random_key, element) : p);
    for (int j = 0; j < moment_count(kRule); ++j) updated[j][i] = moments[j];
  }
  for (int j = 0; j < moment_count(kRule); ++j)
    store_moment(work, state_of(work, kRule, j), is_state2(kRule, j), updated[j]);
}

static inline Coefficients coefficients_at(const constant StepArguments& args, const device float* lr, int64_t number) {
  return coefficients_for(args.rule, args.settings, args.has_lr ? *lr : args.settings.lr, number, args.stream);
}

// With clipping, this comes first: each block's squares of the parameter and of its direction.
kernel void measure_step(STEP_PARAMETERS, TASK_PARAMETERS) {
  const Step work = STEP_OF(coefficients_at(args, lr, args.number > 0 ? args.number : *taken + 1));
  if (args.rule == Rule::kAdam) return measure<Rule::kAdam>(work, squares);
  measure<Rule::kMomentum>(work, squares);
}

// One task. It counts the step, and leaves the clipping factor in place of the first square.
kernel void begin_step(device int64_t* taken, device float* squares, const constant StepArguments& args,
                       TASK_PARAMETERS) {
  float of_parameter = 0;
  float of_direction = 0;
  const bool clips = args.settings.max_unorm > 0;
  for (int64_t block = lane; clips && block < ceil_div(args.count, kSpan); block += kSimdLanes) {
    of_parameter += squares[2 * block];
    of_direction += squares[2 * block + 1];
  }
  const float factor =
      clipping_factor(args.settings.max_unorm, metal::simd_sum(of_parameter), metal::simd_sum(of_direction));
  if (TASK > 0 || lane > 0) return;
  squares[0] = factor;
  if (args.number == 0) ++*taken;
}

kernel void apply_step(STEP_PARAMETERS, TASK_PARAMETERS) {
  Step work = STEP_OF(coefficients_at(args, lr, args.number > 0 ? args.number : *taken));
  work.coefficients.lr *= squares[0];
  switch (args.rule) {
    case Rule::kAdam:
      return apply<Rule::kAdam>(work, args.rounds_at_random);
    case Rule::kAdemamix:
      return apply<Rule::kAdemamix>(work, args.rounds_at_random);
    case Rule::kLion:
      return apply<Rule::kLion>(work, args.rounds_at_random);
    case Rule::kMomentum:
      return apply<Rule::kMomentum>(work, args.rounds_at_random);
    case Rule::kRmsprop:
      return apply<Rule::kRmsprop>(work, args.rounds_at_random);
    case Rule::kAdagrad:
      return apply<Rule::kAdagrad>(work, args.rounds_at_random);
  }
}
