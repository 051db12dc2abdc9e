// What was built and what this machine can run. It needs no torch, so it answers even when the operators
// cannot load.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "backend.h"

namespace {

namespace py = pybind11;

class Kernels {
 public:
  explicit Kernels(uintptr_t address)
      : backend_(reinterpret_cast<const bnb::Backend*>(address)) {  // NOLINT(performance-no-int-to-ptr)
    if (backend_->version != bnb::kBackendVersion) {
      throw std::runtime_error("a kernel library is left from another version of bnb_ops: reinstall it");
    }
    std::istringstream names(backend_->levels);
    for (std::string name; names >> name;) levels_.push_back(name);
  }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(backend_); }
  const char* architectures() const { return backend_->architectures; }
  const std::vector<std::string>& levels() const { return levels_; }
  const std::string& level(int device) const { return levels_.at(backend_->level(device)); }

  void cap(const std::string& name) const {
    for (size_t i = 0; i < levels_.size(); ++i) {
      if (levels_[i] == name) return backend_->cap(static_cast<int>(i));
    }
    throw py::value_error("unknown kernel level '" + name + "': expected one of " + backend_->levels);
  }

 private:
  const bnb::Backend* backend_;
  std::vector<std::string> levels_;
};

std::vector<float> values_of(const bnb::Codebook4& book) { return {std::begin(book.values), std::end(book.values)}; }

}  // namespace

PYBIND11_MODULE(_runtime, module) {
  module.attr("nf4_values") = values_of(bnb::nf4_codebook());
  module.attr("fp4_values") = values_of(bnb::fp4_codebook());
  module.attr("nested_blocksize_4bit") = 1 << bnb::kNestedShift4bit;
  py::class_<Kernels>(module, "Kernels")
      .def(py::init<uintptr_t>())
      .def_property_readonly("address", &Kernels::address)
      .def_property_readonly("architectures", &Kernels::architectures)
      .def_property_readonly("levels", &Kernels::levels)
      .def("level", &Kernels::level, py::arg("device") = 0)
      .def("cap", &Kernels::cap);
}
