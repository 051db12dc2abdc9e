// Every device key, and Meta, gets the same host function.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace bnb::ops {

template <class Function>
void register_on_devices(torch::Library& library, const char* name, Function function) {
  for (const auto key :
       {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::MPS, c10::DispatchKey::Meta}) {
    library.impl(name, torch::dispatch(key, Function(function)));
  }
}

// Codes, scales and optimizer state are constants to autograd, so these operators record nothing.
template <class Function>
void register_without_gradient(torch::Library& library, const char* name, Function function) {
  register_on_devices(library, name, function);
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace bnb::ops
