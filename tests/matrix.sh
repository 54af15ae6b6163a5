#!/usr/bin/env bash
# Tests the wheels in dist/. Each argument, such as 3.11/2.12/core, names a Python, a torch and a
# suite. `make test-wheels` runs this, after putting the Pythons and uv in $CACHE.
set -euo pipefail
cd "$(dirname "$0")/.."

uv=$CACHE/tools/bin/uv
# An empty cache, so that it is the wheel's own adapters that run.
TORCHARENA_CACHE=$(mktemp -d)
export TORCHARENA_CACHE
trap 'rm -rf "$TORCHARENA_CACHE"' EXIT
unset PYTHONPATH

run() {
  local python torch suite group files launcher=()
  IFS=/ read -r python torch suite <<<"$1"
  case $suite in
    core) group=test-core files=(tests/python/test_{adapter,block_end,budget,free_graphs,handles,profile,profile_threads,refusal_lines,refusals,released,spill,spill_saved_tensors,started_work}.py) ;;
    cuda) group=test-core files=(tests/cuda) launcher=(tests/cuda/with-cuda) ;;
    # sparse_solve is tied to tch's torch, where `make test` runs it.
    whole) group=test files=(--ignore tests/python/test_custom_operator.py) ;;
    *) echo "$1 must end in /core, /cuda or /whole." && return 2 ;;
  esac
  local venv=$CACHE/venvs/python$python-torch$torch
  "$uv" venv --quiet --allow-existing --python "$CACHE/python$python/bin/python" "$venv" &&
    "$uv" pip install --quiet --python "$venv" --group "$group" "torch==$torch.*" &&
    "$uv" pip install --quiet --python "$venv" --reinstall-package torcharena dist/*-cp"${python/./}"-*.whl &&
    "$venv/bin/torcharena" doctor | grep -E '^adapter +shipped' &&
    PATH="$venv/bin:$PATH" "${launcher[@]}" python -m pytest -q -m "not slow" "${files[@]}"
}

results=() status=0
for cell; do
  echo "== $cell"
  SECONDS=0 result=passed
  run "$cell" || result=FAILED status=1
  results+=("$cell $result in $SECONDS s")
done
printf '%s\n' "${results[@]}"
exit $status
