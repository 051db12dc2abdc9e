"""Runs clang-tidy on the C++ of the build trees. LINT_SINCE, a git revision, limits it to what has changed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
TREE = Path(os.environ.get("LINT_TREE") or ROOT / "build" / f"cmake-{sys.implementation.cache_tag}")


def other_trees() -> list[Path]:
    """Of the code that an ordinary build on Linux leaves out. They are only configured."""
    if sys.platform != "linux":
        return []
    import torch

    projects = {
        "tests/metal": [f"-DBNB_TORCH_ROOT={torch.__path__[0]}"],
        "csrc": ["-DBNB_KERNELS=", "-DBNB_CHECK=ON"],
    }
    trees = [ROOT / "build" / f"tidy-{Path(source).name}" for source in projects]
    for tree, (source, options) in zip(trees, projects.items(), strict=True):
        subprocess.run(["cmake", "-S", ROOT / source, "-B", tree, *options], check=True, stdout=subprocess.DEVNULL)
    return trees


def changed(sources: list[Path], since: str) -> list[Path]:
    names = subprocess.check_output(["git", "diff", "--name-only", since], cwd=ROOT, text=True).splitlines()
    paths = [ROOT / name for name in names]
    headers = [path for path in paths if path.suffix == ".h" or path.name == ".clang-tidy"]
    # A backend's headers reach only its own folder. The others reach everything.
    folders = {path.parent.parent if path.parent.name == "format" else path.parent for path in headers}
    return [path for path in sources if path in paths or folders & set(path.parents)]


def passes(source: Path, tree: Path) -> bool:
    done = subprocess.run(["clang-tidy", "--quiet", "-p", tree, source], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    # clang-tidy cannot parse the current CUDA headers, so nvcc's warnings stand in for it on .cu files.
    trees = {
        Path(entry["file"]): tree
        for tree in (TREE, *other_trees())
        for entry in json.loads((tree / "compile_commands.json").read_text())
        if entry["file"].endswith(".cpp")
    }
    sources = changed(list(trees), since) if (since := os.environ.get("LINT_SINCE")) else list(trees)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(not all(list(pool.map(passes, sources, map(trees.get, sources)))))


if __name__ == "__main__":
    main()
