#include "cpu/level.h"
#include "cpu/product_int8.h"

namespace bnb::cpu {

void product_int8_scalar(Context& context, const ProductInt8& args) {
  product_int8<Scalar, ScalarByteDot>(context, args);
}

constinit const Kernels scalar_kernels = kernels_for<Scalar>();

}  // namespace bnb::cpu
