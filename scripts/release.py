"""Builds a release in three steps, so that each native library is compiled once. They share the folder `--into`."""

import argparse
import importlib.metadata
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
cmake = runpy.run_path(str(ROOT / "bnb_ops" / "_cmake.py"))
LARGEST_WHEEL = 50e6


def python(*arguments: object, **environment: str) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=os.environ | environment)


def kernels(args: argparse.Namespace, scratch: Path) -> None:
    """The CPU kernels, or with --nvcc those of that toolkit's CUDA major, for every GPU generation."""
    options = {"BNB_KERNELS": "cuda", "CMAKE_CUDA_COMPILER": args.nvcc} if args.nvcc else {"BNB_KERNELS": "cpu"}
    cmake["build"](ROOT / "csrc", scratch, args.into, options)


def operators(args: argparse.Namespace, scratch: Path) -> None:
    """An operator library for each torch minor: those of --torch, or all from the newest back to the oldest."""
    wanted = [f"torch=={minor}.*" for minor in args.torch] or ["torch"]
    for requirement in wanted:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            python("-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder, requirement)
            (torch,) = importlib.metadata.distributions(path=[folder])
            options = {"BNB_KERNELS": "", **cmake["operator_options"](f"{folder}/torch", torch.version)}
            cmake["build"](ROOT / "csrc", Path(folder, "tree"), args.into, options)
        if not args.torch and (minor := cmake["minor_of"](torch.version)) > cmake["OLDEST_TORCH"]:
            wanted.append("torch<{}.{}".format(*minor))


def wheel(args: argparse.Namespace, scratch: Path) -> None:
    """A wheel for this Python, in dist/, with the libraries that the other steps built."""
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT, BNB_OPS_PREBUILT=str(args.into))
    (built,) = scratch.glob("*.whl")
    if built.stat().st_size > LARGEST_WHEEL:
        sys.exit(f"{built.name} has {built.stat().st_size / 1e6:.0f} MB, over the limit of {LARGEST_WHEEL / 1e6:.0f}")
    (dist := ROOT / "dist").mkdir(exist_ok=True)
    if sys.platform == "linux":  # where the tag must say which glibc it needs
        of_torch = [f"--exclude={name}" for name in ("libc10.so", "libtorch_cpu.so", "libgomp.so.1")]
        python("-m", "auditwheel", "repair", *of_torch, "--wheel-dir", dist, built)
    else:
        (dist / built.name).write_bytes(built.read_bytes())


def main() -> None:
    steps = {step.__name__: step for step in (kernels, operators, wheel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps, help=" ".join(f"{name}: {step.__doc__}" for name, step in steps.items()))
    parser.add_argument("--into", type=lambda path: Path(path).resolve(), default=ROOT / "build" / "release")
    parser.add_argument("--nvcc", type=lambda path: Path(path).as_posix())
    parser.add_argument("--torch", nargs="+", default=[], metavar="2.N")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        steps[args.step](args, Path(scratch))


if __name__ == "__main__":
    main()
