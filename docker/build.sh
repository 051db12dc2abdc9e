#!/usr/bin/env bash
# Installs Python and nvcc's host compiler, and builds bnb_ops from source into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++-14 python3-dev python3-venv
PIP_NO_CACHE_DIR=1 python3 dev.py test --collect-only --quiet --quiet
