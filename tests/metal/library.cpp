// torch's Metal classes for CPU tensors: a "library" is the shader text, compiled as C++.
// METAL_STAND_IN_VERSION names the Metal version, and METAL_STAND_IN_FLAGS adds compiler flags.
#include <ATen/core/Tensor.h>
#include <ATen/native/mps/MetalShaderLibrary.h>
#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <list>
#include <mutex>
#include <regex>
#include <sstream>

#include "simd_group.h"

namespace at::native::mps {
namespace {

using Entry = void (*)(const std::vector<stand_in::Slot>&, unsigned);

std::mutex queue;
std::vector<stand_in::Slot> slots;
std::list<std::string> values;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::string text_of(const char* path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

void* compile(const std::string& shaders) {
  TORCH_CHECK(std::ranges::all_of(shaders, isascii), "torch decodes shaders as ASCII");
  std::string source = shaders;
  const std::regex kernel(R"(kernel void (\w+))");
  for (std::sregex_iterator match(shaders.begin(), shaders.end(), kernel), end; match != end; ++match) {
    source += match->format(
        "extern \"C\" void run_$1(const std::vector<stand_in::Slot>& slots, unsigned groups) {"
        " stand_in::dispatch($1, slots, groups); }\n");
  }
  const std::string command =
      COMPILER " -std=c++23 -O2 -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none -w -shared -fPIC -I'" HEADERS
               "' -D__METAL_VERSION__=" +
      setting("METAL_STAND_IN_VERSION", "310") + " " + setting("METAL_STAND_IN_FLAGS", "");
  const std::string inputs = command + source + text_of(HEADERS "/metal_stdlib") + text_of(HEADERS "/simd_group.h");
  const std::string path = c10::str(CACHE "/", std::hash<std::string>{}(inputs), ".so");
  if (!std::filesystem::exists(path)) {
    const std::string own = c10::str(path, ".", getpid());
    std::ofstream(own + ".cpp") << source;
    // NOLINTNEXTLINE(bugprone-command-processor)
    TORCH_CHECK(std::system(c10::str(command, " '", own, ".cpp' -o '", own, "'").c_str()) == 0,
                "the shaders do not compile");
    std::filesystem::rename(own, path);
  }
  return dlopen(path.c_str(), RTLD_NOW);
}

void bind(unsigned index, const stand_in::Slot& slot) {
  TORCH_CHECK(index < 31, "Metal has 31 buffer slots");
  slots.resize(std::max<size_t>(slots.size(), index + 1));
  slots[index] = slot;
}

}  // namespace

MetalShaderLibrary::~MetalShaderLibrary() = default;
DynamicMetalShaderLibrary::~DynamicMetalShaderLibrary() = default;
// Never called, but virtual in newer versions of torch.
std::vector<std::string> MetalShaderLibrary::getFunctionNames() { TORCH_CHECK(false, "the stand-in lists no shaders"); }
MTLLibrary_t MetalShaderLibrary::getLibrary() { return library != nullptr ? library : library = compile(shaderSource); }
MTLLibrary_t MetalShaderLibrary::getLibrary(const std::initializer_list<std::string>& /*params*/) { return nullptr; }

MetalKernelFunction* MetalShaderLibrary::getCachedKernelFunctionPtr(const std::string& name) {
  auto& function = kernelCache[name];
  if (!function) {
    void* entry = dlsym(getLibrary(), ("run_" + name).c_str());
    TORCH_CHECK(entry != nullptr, "there is no shader ", name);
    function = std::make_unique<MetalKernelFunction>(nullptr, entry);
  }
  return function.get();
}

MetalKernelFunction::MetalKernelFunction(MTLComputePipelineState_t cps_, MTLFunction_t f_) : cps(cps_), func(f_) {}
MetalKernelFunction::~MetalKernelFunction() {}
uint64_t MetalKernelFunction::getThreadExecutionWidth() const { return stand_in::kLanes; }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
void MetalKernelFunction::runCommandBlock(std::function<void()> f) {
  const std::scoped_lock lock(queue);
  f();
}

void MetalKernelFunction::startEncoding() {
  slots.clear();
  values.clear();
}

void MetalKernelFunction::setArg(unsigned idx, const at::TensorBase& t) {
  bind(idx, {const_cast<void*>(t.const_data_ptr()), 0});
}

void MetalKernelFunction::setArg(unsigned idx, const void* ptr, uint64_t size) {
  TORCH_CHECK(size <= 4096, "Metal copies at most 4096 bytes");
  bind(idx, {values.emplace_back(static_cast<const char*>(ptr), size).data(), size});
}

void MetalKernelFunction::dispatch(uint64_t length, std::optional<uint64_t> groupSize) {
  TORCH_CHECK(groupSize == stand_in::kLanes && length % stand_in::kLanes == 0 && length >> 32 == 0,
              "the stand-in runs whole SIMD groups");
  reinterpret_cast<Entry>(func)(slots, length / stand_in::kLanes);
}

}  // namespace at::native::mps
