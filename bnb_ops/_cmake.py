"""Runs the CMake build, for setup.py and for the loader. It imports nothing else of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import IO

OLDEST_TORCH = (2, 11)


def minor_of(torch_version: str) -> tuple[int, int]:
    major, minor = torch_version.split(".")[:2]
    return int(major), int(minor)


def operator_options(torch_root: str, torch_version: str) -> dict[str, str]:
    return {
        "BNB_TORCH_ROOT": Path(torch_root).as_posix(),
        "BNB_TORCH_VERSION": "{}.{}".format(*minor_of(torch_version)),
    }


def build(source: Path, tree: Path, prefix: Path, options: dict[str, str], log: IO[str] | None = None) -> None:
    import ninja

    def cmake(*arguments: object) -> None:
        command = [sys.executable, "-m", "cmake", *map(str, arguments)]
        subprocess.run(command, check=True, stdout=log, stderr=log)

    # Outside a developer prompt only Windows' default generator finds Visual Studio.
    # The ninja package knows its place in an environment that is not activated, PATH does under pip's isolation.
    program = shutil.which("ninja", path=os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()]))
    generator = (
        [] if os.name == "nt" and "VCINSTALLDIR" not in os.environ else ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={program}"]
    )
    cmake("-S", source, "-B", tree, *generator, *(f"-D{name}={value}" for name, value in options.items()))
    cmake("--build", tree, "--config", "Release", "--parallel", os.environ.get("MAX_JOBS") or os.cpu_count())
    cmake("--install", tree, "--config", "Release", "--strip", "--prefix", prefix)
