name: Prepare
description: Installs what the make targets need and do not install by themselves.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: /usr/local/bin/micromamba
        init-shell: none
    - run: rustup toolchain install
      shell: bash
    - run: sudo .ci/packages
      shell: bash
