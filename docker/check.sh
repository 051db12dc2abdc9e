#!/usr/bin/env bash
# Runs the demo and the tests, on what build.sh built.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
bnb-ops info
python examples/generate.py
python -m pytest --numprocesses auto --maxprocesses 8 "$@"
