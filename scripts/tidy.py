"""Runs the linters. `--fix` rewrites what can be; `--since REV` limits clang-tidy to what has changed."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
NATIVE = ["*.cpp", "*.h", "*.cu", "*.cuh"]


def git(*arguments: str) -> list[str]:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()


def passes(*command: str) -> bool:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(f"{command[0]} {command[-1]}: {'failed' if done.returncode else 'ok'}", flush=True)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def tidy_commands(tree: Path, since: str | None) -> list[list[str]]:
    # clang-tidy cannot parse the current CUDA headers, so nvcc's warnings stand in for it on .cu files.
    entries = json.loads((tree / "compile_commands.json").read_text())
    sources = sorted({Path(entry["file"]) for entry in entries if entry["file"].endswith(".cpp")})
    if since:
        changed = [ROOT / name for name in git("diff", "--name-only", since, "--", "csrc", ".clang-tidy")]
        headers = [path for path in changed if path.suffix == ".h" or path.name == ".clang-tidy"]
        # A backend's headers reach only its own folder. The others reach everything.
        folders = {path.parent.parent if path.parent.name == "format" else path.parent for path in headers}
        sources = [path for path in sources if path in changed or folders & set(path.parents)]
    return [["clang-tidy", "--quiet", "-p", str(tree), str(path)] for path in sources]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true")
    parser.add_argument("--since")
    parser.add_argument("--tree", type=Path, default=ROOT / "build" / f"cmake-{sys.implementation.cache_tag}")
    args = parser.parse_args()

    listed = git("ls-files", "--cached", "--others", "--exclude-standard", *NATIVE)
    native = [name for name in listed if (ROOT / name).exists()]
    results = [
        passes("ruff", "format", *([] if args.fix else ["--check"]), "."),
        passes("ruff", "check", *(["--fix"] if args.fix else []), "."),
        passes("clang-format", *native, *(["-i"] if args.fix else ["--Werror", "--dry-run"])),
    ]
    if not args.fix:
        results.append(passes("mypy"))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results += pool.map(lambda command: passes(*command), tidy_commands(args.tree, args.since))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
