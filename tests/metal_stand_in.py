"""Builds the Metal backend over tests/metal's stand-ins, and lets it serve CPU tensors."""

import contextlib
import functools
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from bnb_ops import _cmake, _native

TREE = Path(__file__).parents[1] / "build" / f"metal-stand-in-{torch.__version__}"
BUILDS = sys.platform == "linux" and (Path(__file__).parents[1] / "csrc").exists()


@functools.cache
def built():
    TREE.mkdir(parents=True, exist_ok=True)
    library = TREE / "metal_stand_in.loaded.so"
    # Installing rewrites its file in place, which would crash another worker that has loaded it.
    with FileLock(TREE / "lock"), tempfile.TemporaryDirectory(dir=TREE) as prefix:
        _cmake.build(Path(__file__).parent / "metal", TREE, Path(prefix), {"BNB_TORCH_ROOT": torch.__path__[0]})
        return Path(prefix, "lib", "metal_stand_in.so").replace(library)


@contextlib.contextmanager
def serving():
    _native.attach("cpu", _native.open_metal(built()))
    try:
        yield "cpu"
    finally:
        _native.attach("cpu", _native.kernels["cpu"])
