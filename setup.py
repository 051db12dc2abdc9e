"""Decides what to build, and has CMake build it. docs/install.md lists the environment variables."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.resolve()
cmake = runpy.run_path(str(ROOT / "bnb_ops" / "_cmake.py"))

FIND_TORCH = """
import importlib.metadata, importlib.util
print(importlib.util.find_spec("torch").submodule_search_locations[0])
print(importlib.metadata.version("torch"))
"""


def torch_options() -> dict[str, str]:
    # -I gets a child out of pip's isolated environment, back to where the user's torch is.
    for flags in ([], ["-I"]):
        found = subprocess.run([sys.executable, *flags, "-c", FIND_TORCH], capture_output=True, text=True)
        if found.returncode == 0:
            root, version = found.stdout.splitlines()
            if cmake["minor_of"](version) >= cmake["OLDEST_TORCH"]:
                return cmake["operator_options"](root, version)
    print("No supported torch is installed yet, so the operators will be compiled on first import.")
    return {"BNB_TORCH_ROOT": ""}


def gpus_present() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True)
    generations = set(found.stdout.split()) if found.returncode == 0 else set()
    return ";".join(sorted(generation for generation in generations if float(generation) >= 7.5))


def kernel_options() -> dict[str, str]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), *os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    backend = os.environ.get("BNB_OPS_BACKEND") or ("cuda" if nvcc else "cpu")
    if backend == "cpu":
        return {"BNB_KERNELS": "cpu"}
    if backend != "cuda":
        sys.exit(f"BNB_OPS_BACKEND must be 'cpu' or 'cuda', not {backend!r}")
    if not nvcc:
        sys.exit("BNB_OPS_BACKEND is 'cuda', but there is no nvcc under CUDA_HOME or on PATH")
    return {
        "BNB_KERNELS": "cpu;cuda",
        "CMAKE_CUDA_COMPILER": nvcc,
        "BNB_CUDA_ARCHITECTURES": os.environ.get("TORCH_CUDA_ARCH_LIST") or gpus_present(),
    }


class BuildWithCMake(build_ext):
    def run(self) -> None:
        prebuilt = os.environ.get("BNB_OPS_PREBUILT")
        options = {
            **({"BNB_KERNELS": "", "BNB_TORCH_ROOT": ""} if prebuilt else kernel_options() | torch_options()),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "BNB_WERROR": os.environ.get("BNB_OPS_WERROR", "OFF"),
        }
        package = Path(self.get_ext_fullpath("bnb_ops._runtime")).parent.resolve()
        shutil.rmtree(package / "lib", ignore_errors=True)  # an earlier build may have had other parts
        tree = ROOT / "build" / f"cmake-{sys.implementation.cache_tag}"
        cmake["build"](ROOT / "csrc", tree, package, options)
        if prebuilt:
            shutil.copytree(Path(prebuilt, "lib"), package / "lib", dirs_exist_ok=True)


class BuildWithStartupHook(build_py):
    def run(self) -> None:
        super().run()
        # Python reads .pth files only at the top of site-packages.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        shutil.copy(ROOT / "bnb_ops_switch" / "bnb_ops.pth", top)


setup(
    ext_modules=[Extension("bnb_ops._runtime", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "build_py": BuildWithStartupHook},
)
