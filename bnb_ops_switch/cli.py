"""The `bnb-ops` command."""

import argparse
import os
import site
import subprocess
import sys
from pathlib import Path


def run(arguments: list[str]) -> int:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    if not any(Path(folder, "bnb_ops.pth").exists() for folder in folders):
        sys.exit(f"bnb-ops: there is no bnb_ops.pth in {folders}: install bnb_ops into this Python with pip")
    os.environ["BNB_OPS_ENABLE"] = "1"
    command = [sys.executable, *arguments]
    if os.name == "nt":  # where exec would return to the shell at once
        return subprocess.call(command)
    os.execv(sys.executable, command)


def info() -> int:
    print(f"Python {sys.version.split()[0]}, {sys.executable}")
    try:
        from bnb_ops._report import report
    except (ImportError, OSError, ValueError) as error:
        print(f"bnb_ops does not load: {error}")
        if error.__cause__:
            print(f"The cause: {error.__cause__}")
        return 1
    return 0 if report() else 1


def main() -> None:
    # Everything after `run` is Python's, options included.
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in ([], ["-h"], ["--help"]):
        sys.exit(run(sys.argv[2:]))
    parser = argparse.ArgumentParser(prog="bnb-ops")
    commands = parser.add_subparsers(required=True, metavar="run|info")
    commands.add_parser("info", help="say what was built, and check each device")
    runner = commands.add_parser("run", help="run Python, and all that it starts, with bnb_ops for bitsandbytes")
    runner.add_argument("arguments", nargs="+", help="as after `python`: script.py or -m module, then its own")
    parser.parse_args()
    sys.exit(info())
