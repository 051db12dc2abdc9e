#include <ATen/MemoryOverlap.h>

#include <map>
#include <utility>
#include <vector>

#include "ops/call.h"
#include "ops/checks.h"
#include "ops/registration.h"

namespace bnb::ops {
namespace {

constexpr const char* kOp = "bnb::optimizer_step";

Rule checked_rule(std::string_view name) {
  constexpr std::pair<std::string_view, Rule> rules[] = {{"adam", Rule::kAdam},       {"ademamix", Rule::kAdemamix},
                                                         {"lion", Rule::kLion},       {"momentum", Rule::kMomentum},
                                                         {"rmsprop", Rule::kRmsprop}, {"adagrad", Rule::kAdagrad}};
  for (const auto& [known, rule] : rules) {
    if (name == known) return rule;
  }
  TORCH_CHECK(false, kOp, ": rule must be adam, ademamix, lion, momentum, rmsprop or adagrad, not '", name, "'");
}

struct Lists {
  at::TensorList params, grads, steps, state1, state2, absmax1, absmax2;
  // Each list of state is one flat tensor, with the parameters' parts in order. Those of state1 and state2 are
  // padded to whole blocks.
  bool packed;
  int64_t number;  // of this step, in place of `steps`; or 0
};

// Parameters that one backend call can serve, checked, with the copies that make them contiguous.
class Batches {
 public:
  Batches(Rule rule, const Lists& lists, const at::Tensor& map1, const at::Tensor& map2)
      : rule_(rule), number_(lists.number) {
    const size_t count = lists.packed ? 1 : lists.params.size();
    const bool two_states = moment_count(rule) > 1;
    size_t quantized = 0;
    for (const at::Tensor& state : lists.state1) quantized += state.scalar_type() == at::kByte ? 1 : 0;
    check_length("grads", lists.grads, lists.params.size());
    check_length("steps", lists.steps, number_ > 0 ? 0 : count);
    check_length("state1", lists.state1, count);
    check_length("state2", lists.state2, two_states ? count : 0);
    check_length("absmax1", lists.absmax1, quantized);
    check_length("absmax2", lists.absmax2, two_states ? quantized : 0);
    TORCH_CHECK(quantized == 0 || (map1.defined() && (map2.defined() || !two_states)), kOp,
                ": 8-bit state needs its maps");
    for (size_t i = 0, scaled = 0; i < lists.params.size(); ++i) {
      add(lists, i, lists.packed ? 0 : i, scaled);
      scaled += !lists.packed && lists.state1[i].scalar_type() == at::kByte ? 1 : 0;
    }
    for (const auto& [key, tensors] : batches_) {
      if (key.quantized) check_map(kOp, "map1", map1, key.device());
      if (key.quantized && two_states) check_map(kOp, "map2", map2, key.device());
    }
  }

  void run(const Settings& settings, const at::Tensor& lr, const at::Tensor& map1, const at::Tensor& map2) {
    const at::Tensor maps[] = {dense(map1), dense(map2)};
    for (const auto& [key, tensors] : batches_) {
      if (key.device().is_meta()) continue;
      Call call(key.device());
      // A rate on the host is read there. Copying it to a GPU would wait for that.
      const at::Tensor device_lr = lr.defined() && !lr.is_cpu() ? lr.to(key.device(), at::kFloat) : at::Tensor();
      call->optimizer_step(call, {.rule = rule_,
                                  .settings = settings,
                                  .lr = input_buffer(device_lr),
                                  .dtype = backend_dtype(key.dtype),
                                  .quantized = key.quantized,
                                  .map1 = key.quantized ? input_buffer(maps[0]) : Buffer{},
                                  .map2 = key.quantized && moment_count(rule_) > 1 ? input_buffer(maps[1]) : Buffer{},
                                  .tensors = tensors.data(),
                                  .tensor_count = static_cast<int64_t>(tensors.size()),
                                  .number = number_});
    }
    for (const auto& [original, copy] : copies_) {
      if (original != nullptr) original->copy_(copy);
    }
    for (const at::Tensor& step : idle_steps_) step.add_(1);
  }

 private:
  struct Key {
    c10::DeviceType type;
    c10::DeviceIndex index;
    at::ScalarType dtype;
    bool quantized;

    c10::Device device() const { return {type, index}; }
    bool operator<(const Key& other) const {
      return std::tie(type, index, dtype, quantized) < std::tie(other.type, other.index, other.dtype, other.quantized);
    }
  };

  static void check_length(const char* name, at::TensorList list, size_t needed) {
    TORCH_CHECK(list.size() == needed, kOp, ": ", name, " has ", list.size(), " tensors, but ", needed, " are needed");
  }

  void add(const Lists& lists, size_t i, size_t own, size_t scaled) {
    const at::Tensor& parameter = lists.params[i];
    const at::Tensor& grad = lists.grads[i];
    const c10::Device device = parameter.device();
    const auto describe = [&] { return c10::str("parameter ", i, ", of shape ", parameter.sym_sizes()); };
    check_float(kOp, "a parameter", parameter.scalar_type());
    TORCH_CHECK(grad.layout() == at::kStrided, kOp, ": the gradient of ", describe(), " is sparse");
    TORCH_CHECK(grad.sym_sizes() == parameter.sym_sizes(), kOp, ": ", describe(), " has a gradient of shape ",
                grad.sym_sizes());

    const bool quantized = lists.state1[own].scalar_type() == at::kByte;
    const at::ScalarType state_dtype = quantized ? at::kByte : at::kFloat;
    const c10::SymInt count = parameter.sym_numel();
    const c10::SymInt blocks = (count + (kStateBlock - 1)) / kStateBlock;
    const int planes = rule_ == Rule::kAdemamix ? 2 : 1;
    const auto take = [&](const char* name, const at::Tensor& tensor, at::ScalarType dtype, const c10::SymInt& size,
                          bool written) {
      check_tensor(kOp, name, tensor, device, dtype, size, describe);
      if (device.is_meta()) return Buffer{};
      if (tensor.is_contiguous()) return written ? output_buffer(tensor) : input_buffer(tensor);
      TORCH_CHECK(!written || at::has_internal_overlap(tensor) != at::MemOverlap::Yes, kOp, ": ", name,
                  " has elements that share memory, for ", describe());
      return output_buffer(copies_.emplace_back(written ? &tensor : nullptr, dense(tensor)).second);
    };
    size_t slot = 0;
    const auto take_state = [&](const char* name, const at::Tensor& tensor, at::ScalarType dtype,
                                const c10::SymInt& size, int64_t granule) {
      if (!lists.packed) return take(name, tensor, dtype, size, true);
      int64_t& used = packed_used_[slot++];
      const int64_t first = std::exchange(used, used + round_up(size.guard_int(__FILE__, __LINE__), granule));
      TORCH_CHECK(tensor.device() == device && tensor.scalar_type() == dtype && tensor.is_contiguous() &&
                      tensor.sym_numel() >= used,
                  kOp, ": packed ", name, " must be contiguous ", dtype, " on ", device, ", with ", used,
                  " elements to reach the end of ", describe(), ", but it is ", tensor.scalar_type(), " ",
                  tensor.sym_sizes(), " on ", tensor.device());
      if (device.is_meta()) return Buffer{};
      return Buffer{static_cast<char*>(output_buffer(tensor).data) + first * tensor.element_size(), &tensor};
    };
    const bool two_states = moment_count(rule_) > 1;
    const StepTensor tensor{
        .parameter = take("the parameter", parameter, parameter.scalar_type(), count, true),
        .grad = take("the gradient", grad, parameter.scalar_type(), count, false),
        .state1 = take_state("state1", lists.state1[own], state_dtype, count * planes, kStateBlock),
        .state2 = two_states ? take_state("state2", lists.state2[own], state_dtype, count, kStateBlock) : Buffer{},
        .absmax1 = quantized ? take_state("absmax1", lists.absmax1[scaled], at::kFloat, blocks * planes, 1) : Buffer{},
        .absmax2 =
            quantized && two_states ? take_state("absmax2", lists.absmax2[scaled], at::kFloat, blocks, 1) : Buffer{},
        .step = number_ > 0 ? Buffer{} : take_state("step", lists.steps[own], at::kLong, 1, 1),
        .count = device.is_meta() ? 1 : parameter.numel(),
        .stream = static_cast<uint32_t>(i)};
    if (tensor.count > 0) {
      batches_[{device.type(), device.index(), parameter.scalar_type(), quantized}].push_back(tensor);
    } else if (number_ == 0) {
      idle_steps_.push_back(lists.packed ? lists.steps[0].flatten()[static_cast<int64_t>(i)] : lists.steps[i]);
    }
  }

  Rule rule_;
  int64_t number_;
  std::map<Key, std::vector<StepTensor>> batches_;
  std::list<std::pair<const at::Tensor*, at::Tensor>> copies_;  // with where to copy back to, if anywhere
  std::vector<at::Tensor> idle_steps_;                          // of empty parameters
  int64_t packed_used_[5] = {};
};

void optimizer_step(at::TensorList params, at::TensorList grads, at::TensorList steps, at::TensorList state1,
                    at::TensorList state2, at::TensorList absmax1, at::TensorList absmax2, const OptionalTensor& map1,
                    const OptionalTensor& map2, std::string_view rule_name, double lr, at::ArrayRef<double> betas,
                    double eps, double weight_decay, const OptionalTensor& lr_tensor, double alpha, double t_alpha,
                    double t_beta3, double grad_scale, double max_unorm, bool nesterov, bool bias_correction,
                    bool coupled, bool skip_zeros, bool stochastic_rounding, int64_t seed, int64_t step, bool packed) {
  const Rule rule = checked_rule(rule_name);
  const size_t beta_count = rule == Rule::kAdemamix ? 3 : 2;
  TORCH_CHECK(betas.size() == beta_count, kOp, ": ", rule_name, " needs ", beta_count, " betas, not ", betas.size());
  TORCH_CHECK(max_unorm <= 0 || can_clip(rule), kOp, ": max_unorm applies to adam and momentum, not to ", rule_name);
  TORCH_CHECK(step >= 0, kOp, ": step counts from 1, so it cannot be ", step);
  const at::Tensor rate = or_undefined(lr_tensor);
  TORCH_CHECK(!rate.defined() || rate.sym_numel() == 1, kOp, ": lr_tensor must have one element, not ",
              rate.sym_numel());

  const c10::AutoGradMode no_grad(false);
  const Lists lists{params, grads, steps, state1, state2, absmax1, absmax2, packed, step};
  Batches batches(rule, lists, or_undefined(map1), or_undefined(map2));
  if (params.empty() || params[0].is_meta()) return;
  const auto single = [](double value) { return static_cast<float>(value); };
  const Settings settings{.lr = rate.defined() && rate.is_cpu() ? rate.item<float>() : single(lr),
                          .beta1 = single(betas[0]),
                          .beta2 = single(betas[1]),
                          .beta3 = single(betas.back()),
                          .alpha = single(alpha),
                          .eps = single(eps),
                          .weight_decay = single(weight_decay),
                          .t_alpha = single(t_alpha),
                          .t_beta3 = single(t_beta3),
                          .grad_scale = single(grad_scale),
                          .max_unorm = single(max_unorm),
                          .nesterov = nesterov,
                          .bias_correction = bias_correction,
                          .coupled = coupled,
                          .skip_zeros = skip_zeros,
                          .stochastic = stochastic_rounding,
                          .seed = static_cast<uint32_t>(seed ^ seed >> 32)};
  // So that autograd notices if a value that it saved has changed.
  for (const at::Tensor& parameter : params) parameter.unsafeGetTensorImpl()->bump_version();
  batches.run(settings, rate, or_undefined(map1), or_undefined(map2));
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "optimizer_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] steps, Tensor(c!)[] state1,"
      " Tensor(d!)[] state2, Tensor(e!)[] absmax1, Tensor(f!)[] absmax2, Tensor? map1, Tensor? map2, str rule,"
      " float lr, float[] betas, float eps, float weight_decay, *, Tensor? lr_tensor=None, float alpha=0.,"
      " float t_alpha=0., float t_beta3=0., float grad_scale=1., float max_unorm=0., bool nesterov=False,"
      " bool bias_correction=True, bool coupled=False, bool skip_zeros=False, bool stochastic_rounding=False,"
      " int seed=0, int step=0, bool packed=False) -> ()",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "optimizer_step", TORCH_FN(optimizer_step));
  // So that a sparse gradient gets our message rather than the dispatcher's.
  for (const auto key : {c10::DispatchKey::SparseCPU, c10::DispatchKey::SparseCUDA}) {
    library.impl("optimizer_step", torch::dispatch(key, TORCH_FN(optimizer_step)));
  }
}

}  // namespace
}  // namespace bnb::ops
