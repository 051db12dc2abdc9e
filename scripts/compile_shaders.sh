#!/usr/bin/env bash
# On a Mac with Xcode: compiles the Metal shaders for each dtype, with and without Metal's own bfloat. It needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
tree=build/shaders
cmake -S tests/metal -B $tree --log-level=WARNING # which joins them, as the real build does
for version in 3.0 3.1; do
  for dtype in 0 1 2; do
    xcrun metal -std=metal$version -fno-fast-math -DBNB_DTYPE=$dtype -c $tree/shaders.metal -o $tree/shaders.air
  done
done
