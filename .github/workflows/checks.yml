name: checks
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        script: [run, slow]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: matrix.script == 'slow'
        run: |
          sudo apt-get update
          sudo apt-get install --yes qemu-user g++-aarch64-linux-gnu g++-mingw-w64-x86-64-posix wine
      - run: .ci/${{ matrix.script }}
        env:
          LINT_SINCE: ${{ github.event.pull_request.base.sha || github.event.before }}

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: { environment-name: lint, create-args: -c conda-forge actionlint }
      - run: actionlint
        shell: bash -el {0}
