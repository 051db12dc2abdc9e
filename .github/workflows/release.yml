# Each native library is built once, then packed into a wheel for each Python and tested. A tag publishes the wheels.
name: release
on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [setup.py, pyproject.toml, "csrc/**", "scripts/**", .github/workflows/release.yml]
  workflow_dispatch:
permissions:
  contents: read
env:
  MACOSX_DEPLOYMENT_TARGET: "14.0"
defaults:
  run:
    shell: bash
jobs:
  native:
    strategy:
      fail-fast: false
      matrix:
        platform: &platforms
          - { name: linux-x64, runner: ubuntu-24.04, image: quay.io/pypa/manylinux_2_28_x86_64 }
          - { name: linux-arm64, runner: ubuntu-24.04-arm, image: quay.io/pypa/manylinux_2_28_aarch64 }
          - { name: windows-x64, runner: windows-2022, image: "" }
          - { name: macos-arm64, runner: macos-14, image: "" }
        part: [cpu, operators, "12.9", "13.0"]
        exclude:
          - { platform: { name: macos-arm64 }, part: "12.9" }
          - { platform: { name: macos-arm64 }, part: "13.0" }
    runs-on: ${{ matrix.platform.runner }}
    container: ${{ matrix.platform.image }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
        with: { version: "3.12" }
      - if: matrix.part == 'cpu'
        run: python scripts/release.py kernels
      - if: matrix.part == 'operators'
        run: python scripts/release.py operators
      - if: startsWith(matrix.part, '1')
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          init-shell: none
          create-args: -c conda-forge cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-version=${{ matrix.part }}
      - if: startsWith(matrix.part, '1') && runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: startsWith(matrix.part, '1')
        run: python scripts/release.py kernels --nvcc "$MAMBA_ROOT_PREFIX/envs/cuda/$NVCC"
        env:
          NVCC: ${{ runner.os == 'Windows' && 'Library/bin/nvcc.exe' || 'bin/nvcc' }}
      - uses: actions/upload-artifact@v4
        with:
          name: native-${{ matrix.platform.name }}-${{ matrix.part }}
          path: build/release

  wheel:
    needs: native
    strategy:
      fail-fast: false
      matrix:
        platform: *platforms
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.platform.runner }}
    container: ${{ matrix.platform.image }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
        with: { version: "${{ matrix.python }}" }
      - uses: actions/download-artifact@v4
        with:
          pattern: native-${{ matrix.platform.name }}-*
          merge-multiple: true
          path: build/release
      - if: runner.os == 'macOS'
        run: echo _PYTHON_HOST_PLATFORM=macosx-14.0-arm64 >> "$GITHUB_ENV"
      - run: python scripts/release.py wheel
      - run: python scripts/check_wheel.py dist --torch "$TORCH"
        env:
          TORCH: ${{ matrix.python == '3.10' && 'torch==2.11.*' || 'torch' }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.platform.name }}-${{ matrix.python }}
          path: dist

  shaders:
    runs-on: macos-14
    steps:
      - uses: actions/checkout@v4
      - run: scripts/compile_shaders.sh

  publish:
    if: github.ref_type == 'tag'
    needs: [wheel, shaders]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { pattern: "wheel-*", merge-multiple: true, path: dist }
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
