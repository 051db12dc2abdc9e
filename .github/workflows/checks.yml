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
    container: gcc:16-trixie
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update
          apt-get install --yes python3-dev python3-venv clang
      - if: matrix.script == 'slow'
        run: apt-get install --yes qemu-user wine
      - if: matrix.script == 'slow'
        uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none }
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
