"""Sets up .venv with bnb_ops built from this checkout, then runs a task in it.

python dev.py demo | test | lint | benchmark [arguments of the task]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parent.resolve()
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")

BUILD_TOOLS = ["torch", "setuptools>=84", "cmake>=4.4", "ninja", "pybind11>=3.1"]
TASKS = {
    "demo": ("hf", ["examples/generate.py"]),
    "test": ("test", ["-m", "pytest", "--numprocesses", "auto", "--maxprocesses", "8"]),
    "lint": ("lint", ["-m", "pre_commit", "run", "--all-files", "--hook-stage", "manual", "--show-diff-on-failure"]),
    "benchmark": ("benchmark", ["-m", "benchmarks"]),
}


def python(*arguments: str) -> None:
    # Unlike a shell's, Python's default leaves out /usr/local/bin, where a newer compiler is installed.
    path = os.environ.get("PATH", f"/usr/local/bin:{os.defpath}")
    environment = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{path}"}
    if status := subprocess.run([SCRIPTS / "python", *arguments], cwd=ROOT, env=environment).returncode:
        sys.exit(status)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, command = TASKS[sys.argv[1]]
    if not VENV.exists():
        venv.create(VENV, with_pip=True)
    print(f"Installing into {VENV}. The first time, this takes several minutes.", flush=True)
    python("-m", "pip", "install", "--quiet", *BUILD_TOOLS)
    python("-m", "pip", "install", "--quiet", "--no-build-isolation", "--editable", f".[{extra}]")
    python(*command, *sys.argv[2:])


if __name__ == "__main__":
    main()
