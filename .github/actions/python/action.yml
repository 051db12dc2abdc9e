name: python
description: Puts a Python with the build tools on PATH. On Linux it is the manylinux image's own.
inputs:
  version:
    description: As in 3.12
    required: true
runs:
  using: composite
  steps:
    - if: runner.os != 'Linux'
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.version }}
    - if: runner.os == 'Linux'
      shell: bash
      run: echo "/opt/python/cp${VERSION/./}-cp${VERSION/./}/bin" >> "$GITHUB_PATH"
      env:
        VERSION: ${{ inputs.version }}
    - shell: bash
      run: python -m pip install cmake ninja "auditwheel; sys_platform == 'linux'" "patchelf; sys_platform == 'linux'"
