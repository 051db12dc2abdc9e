"""Finds the operator library for this torch. C++ autograd ties each one to a minor version."""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bnb_ops import _cmake

LIBRARIES = Path(__file__).parent / "lib"
SUFFIX = ".dll" if os.name == "nt" else ".so"


def locate() -> Path:
    minor = _cmake.minor_of(torch.__version__)
    if minor < _cmake.OLDEST_TORCH:
        raise ImportError("bnb_ops needs torch {}.{} or later, not ".format(*_cmake.OLDEST_TORCH) + torch.__version__)
    name = "operators_torch{}.{}".format(*minor) + SUFFIX
    if (LIBRARIES / name).exists():
        return LIBRARIES / name
    cached = _cache_folder() / name
    if not cached.exists():
        _compile(cached)
    return cached


def _cache_folder() -> Path:
    digest = hashlib.sha256(f"{torch.version.git_version} {torch.compiled_with_cxx11_abi()}".encode())
    for path in sorted((LIBRARIES / "source").rglob("*.*")):
        digest.update(path.read_bytes())
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "bnb_ops" / f"torch{torch.__version__}-{platform.machine()}-{digest.hexdigest()[:16]}"


def _compile(target: Path) -> None:
    from filelock import FileLock

    folder = target.parent
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks that start together wait for one build. It appears whole or not at all.
    with FileLock(folder / "lock"):
        if target.exists():
            return
        print(f"bnb_ops: compiling the operators for torch {torch.__version__}, once...", file=sys.stderr)
        options = {"BNB_KERNELS": "", **_cmake.operator_options(torch.__path__[0], torch.__version__)}
        with tempfile.TemporaryDirectory(dir=folder) as scratch, open(folder / "build.log", "w") as log:
            try:
                _cmake.build(LIBRARIES / "source", Path(scratch, "tree"), Path(scratch), options, log)
            except (subprocess.CalledProcessError, ImportError) as error:
                raise ImportError(
                    f"bnb_ops has no {LIBRARIES / target.name} for torch {torch.__version__}, and could not "
                    f"compile it. That takes a C++23 compiler (GCC 16 or later) and the cmake and ninja packages; "
                    f"see {log.name}"
                ) from error
            os.replace(Path(scratch, "lib", target.name), target)
