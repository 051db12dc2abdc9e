"""Fast 4-bit and 8-bit layers and optimizers for PyTorch, with bitsandbytes' formats and names."""

from bnb_ops import _native as _native  # loads the operators, so it comes first
from bnb_ops import _vmap, autograd, functional, hf, nn, optim, utils
from bnb_ops.functional.four_bit import matmul_4bit
from bnb_ops.functional.int8 import MatmulLtState, matmul

__version__ = "0.1.0"

# Hugging Face's libraries read these two.
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda", "mps"}

__all__ = [
    "MatmulLtState",
    "autograd",
    "features",
    "functional",
    "hf",
    "matmul",
    "matmul_4bit",
    "nn",
    "optim",
    "supported_torch_devices",
    "utils",
]
