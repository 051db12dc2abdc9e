"""Loads the native libraries, and hands each device's kernels to the operators."""

import ctypes
import os
import sys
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


def _open(library: Path, entry_name: str = "bnb_backend", *addresses: int) -> _runtime.Kernels:
    if not library.exists():
        raise ImportError(f"{library} is missing: reinstall bnb_ops")
    entry = getattr(ctypes.CDLL(str(library)), entry_name)
    entry.restype = ctypes.c_void_p
    return _runtime.Kernels(entry(*map(ctypes.c_void_p, addresses)))


def _open_cuda() -> _runtime.Kernels | str:
    """Or says why not."""
    if torch.version.hip:
        return "this torch is built for ROCm, which bnb_ops does not support"
    if not torch.version.cuda:
        return "this torch is built without CUDA"
    # The driver runs torch's own CUDA major, and any older one. Each library brings its runtime with it.
    matching = LIBRARIES / f"kernels_cuda{torch.version.cuda.partition('.')[0]}{SUFFIX}"
    built = sorted(LIBRARIES.glob(f"kernels_cuda*{SUFFIX}"))
    if not built:
        return "it was built without CUDA. Install the CUDA toolkit, then reinstall with BNB_OPS_BACKEND=cuda"
    return _open(matching if matching in built else built[0])


def open_metal(library: Path) -> _runtime.Kernels:
    return _open(library, "bnb_metal_backend", kernels["cpu"].address)


def attach(device_type: str, opened: _runtime.Kernels | str) -> None:
    entry = ctypes.CDLL(str(operators)).bnb_attach
    entry.argtypes, entry.restype = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_char_p], None
    if isinstance(opened, str):
        return entry(device_type.encode(), None, opened.encode())
    entry(device_type.encode(), opened.address, b"")


def _load() -> None:
    torch.ops.load_library(str(operators))
    metal = open_metal(operators) if sys.platform == "darwin" else "Metal is for macOS"
    found: dict[str, _runtime.Kernels | str] = {"cpu": kernels["cpu"], "cuda": _open_cuda(), "mps": metal}
    for device_type, opened in found.items():
        if not isinstance(opened, str):
            kernels[device_type] = opened
            if cap := os.environ.get(f"BNB_OPS_{device_type.upper()}_LEVEL"):
                opened.cap(cap)
        attach(device_type, opened)


def _after_fork() -> None:
    # GNU OpenMP's threads do not survive a fork, and a child that asks for them again waits forever.
    if ctypes.CDLL(str(operators)).bnb_used_threads():
        torch.set_num_threads(1)


kernels = {"cpu": _open(LIBRARIES / f"kernels_cpu{SUFFIX}")}
operators = _operator_library.locate()
_load()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)
