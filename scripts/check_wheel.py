"""Installs a wheel in a new environment, and tests it there, away from the source."""

import argparse
import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
# These need only torch.
TESTS = [
    "codecs",
    "embeddings",
    "grouped_4bit",
    "import",
    "int8",
    "interchange",
    "linear_4bit",
    "metal",
    "optimizer_rules",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="where the wheels are")
parser.add_argument("--torch", default="torch", help="a requirement, as in torch==2.11.*")
args = parser.parse_args()
(wheel,) = args.folder.resolve().glob("bnb_ops-*.whl")

with tempfile.TemporaryDirectory() as scratch:
    venv.create(environment := Path(scratch, "environment"), with_pip=True)
    python = environment / ("Scripts" if os.name == "nt" else "bin") / "python"
    shutil.copytree(ROOT / "tests", Path(scratch, "tests"))
    for command in (
        ["pip", "install", "--quiet", args.torch, wheel, "pytest", "hypothesis", "safetensors"],
        ["pytest", "--quiet", *(f"tests/test_{name}.py" for name in TESTS)],
    ):
        subprocess.run([python, "-m", *command], cwd=scratch, check=True)
