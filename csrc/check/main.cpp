// Tests a CPU kernel library without Python, against what another machine's scalar kernels recorded.
//
//   check_kernels LIBRARY record FILE
//   check_kernels LIBRARY LEVEL FILE     LEVEL is the one that the library must choose here
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "check/problems.h"

namespace bnb::check {
namespace {

const Backend& open(const char* path) {
#ifdef _WIN32
  void* entry = reinterpret_cast<void*>(GetProcAddress(LoadLibraryA(path), "bnb_backend"));
#else
  void* entry = dlsym(dlopen(path, RTLD_NOW), "bnb_backend");
#endif
  if (entry == nullptr) throw std::runtime_error(std::string("cannot load ") + path);
  return *reinterpret_cast<decltype(&bnb_backend)>(entry)();
}

std::vector<Outcome> solve_all(const Backend& backend, int level) {
  backend.cap(level);
  HostBench bench(backend);
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const Problem problem : kProblems) problem(bench, dtype);
  }
  return bench.outcomes;
}

void run(const Backend& backend, const std::string& wanted, const char* path) {
  const int best = backend.level(0);
  std::vector<Outcome> expected = solve_all(backend, 0);
  const bool records = wanted == "record";
  std::fstream file(path, std::ios::binary | (records ? std::ios::out : std::ios::in));
  file.exceptions(std::ios::failbit | std::ios::badbit);
  for (Outcome& outcome : expected) {
    auto* bytes = reinterpret_cast<char*>(outcome.values.data());
    const std::streamsize size = 4 * std::ssize(outcome.values);
    records ? void(file.write(bytes, size)) : void(file.read(bytes, size));
  }
  if (records) return;

  std::istringstream names(backend.levels);
  std::string name;
  for (int level = 0; level <= best && names >> name; ++level) {
    const std::string fault = difference(expected, solve_all(backend, level), true);
    if (!fault.empty()) throw std::runtime_error(name.append(": ").append(fault));
    std::cout << name << ": ok\n";
  }
  if (wanted != "any" && name != wanted) throw std::runtime_error("the library chose " + name + ", not " + wanted);
}

}  // namespace
}  // namespace bnb::check

int main(int argc, char** argv) {
  try {
    if (argc != 4) throw std::runtime_error("usage: check_kernels LIBRARY record|any|LEVEL FILE");
    bnb::check::run(bnb::check::open(argv[1]), argv[2], argv[3]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
