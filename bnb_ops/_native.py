"""Loads the native libraries, and hands each device's kernels to the operators."""

import ctypes
import os
from pathlib import Path

import torch

from bnb_ops import _operator_library
from bnb_ops._operator_library import LIBRARIES, SUFFIX

try:
    from bnb_ops import _runtime
except ImportError as error:
    raise ImportError(
        f"bnb_ops cannot load its compiled module _runtime from {LIBRARIES.parent}: reinstall it"
    ) from error

kernels: dict[str, _runtime.Kernels] = {}


def _why_no_cuda(library: Path) -> str:
    if torch.version.hip:
        return "this torch is built for ROCm, which bnb_ops does not support"
    if not torch.version.cuda:
        return "this torch is built without CUDA"
    if not _runtime.cuda_architectures:
        return "it was built without CUDA. Install the CUDA toolkit, then reinstall with BNB_OPS_BACKEND=cuda"
    return "" if library.exists() else f"{library} is missing: reinstall bnb_ops"


def _open_kernels(device_type: str, library: Path) -> _runtime.Kernels:
    if not library.exists():
        raise ImportError(f"{library} is missing: reinstall bnb_ops")
    entry = ctypes.CDLL(str(library)).bnb_backend
    entry.restype = ctypes.c_void_p
    opened = _runtime.Kernels(entry())
    if cap := os.environ.get(f"BNB_OPS_{device_type.upper()}_LEVEL"):
        opened.cap(cap)
    return opened


def _load() -> None:
    cuda_library = LIBRARIES / f"kernels_cuda{SUFFIX}"
    why_no_cuda = _why_no_cuda(cuda_library)
    kernels["cpu"] = _open_kernels("cpu", LIBRARIES / f"kernels_cpu{SUFFIX}")
    if not why_no_cuda:
        kernels["cuda"] = _open_kernels("cuda", cuda_library)

    operators = str(_operator_library.locate())
    torch.ops.load_library(operators)
    attach = ctypes.CDLL(operators).bnb_attach
    attach.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_char_p]
    attach.restype = None
    attach(b"cuda", None, why_no_cuda.encode())
    for device_type, opened in kernels.items():
        attach(device_type.encode(), opened.address, b"")


_load()
