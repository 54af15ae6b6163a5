#!/usr/bin/env bash
# Runs the Python suite on each supported CPython, or on the versions given.
# One that is not on PATH comes from conda-forge, through micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$PWD/target/pythons
export CARGO_TARGET_DIR=$folder/target
# The extension is built in place, so the main venv must build its own again afterwards.
rm -f "${VIRTUAL_ENV:-.venv}/.torcharena"
(($#)) || set -- 3.11 3.12 3.13 3.14
for version; do
  python=python$version
  if ! "$python" -c '' 2>/dev/null; then
    python=$folder/$version/bin/python
    [ -x "$python" ] || micromamba create -q -y -p "$folder/$version" -c conda-forge "python=$version"
  fi
  # The debug profile builds sooner, and checks the pool's invariants as the tests run.
  make test-python PYTHON="$python" VENV="$folder/$version-venv" PROFILE=dev
done
