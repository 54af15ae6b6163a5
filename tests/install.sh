#!/usr/bin/env bash
# For a Python such as 3.11, installs any of: wheel, sdist, git. Each goes into a clean venv that has
# torch and is never activated, and runs an example outside the checkout.
# `make test-install` runs this, after putting the Python and uv in $CACHE.
set -euo pipefail
cd "$(dirname "$0")/.."

checkout=$PWD version=$1
shift
uv=$CACHE/tools/bin/uv
declare -A sources=(
  [wheel]=$(echo "$PWD"/dist/*-cp"${version/./}"-*.whl)
  [sdist]=$(echo "$PWD"/dist/*.tar.gz)
  [git]=git+file://$PWD
)
PATH=${PATH//"$VIRTUAL_ENV/bin:"/}
unset VIRTUAL_ENV PYO3_PYTHON PYTHONPATH CARGO_TARGET_DIR
# On a busy machine, threads that wait for each other make the example many times slower.
export OMP_NUM_THREADS=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$checkout/examples/digits.py" .

fail() {
  echo "$1"
  exit 1
}

"$CACHE/tools/bin/python" -m zipfile --extract "${sources[wheel]}" unpacked
find unpacked -name '*.so*' -exec readelf --dynamic {} + >links
if find unpacked -name '*.so*' | grep -vE '/(_native\.[^/]*|adapters/torch-[0-9.]*)\.so$' ||
  grep -iE '\(NEEDED\).*(cuda|cublas|cudnn)|\((RPATH|RUNPATH)\)' links; then
  fail "The wheel has a library, a link to CUDA or a path that it should not have."
fi
diff --recursive "$checkout/crates/torch/shim" unpacked/torcharena/_loader/shim ||
  fail "The wheel lacks the sources from which to compile for a newer torch."
if tar --list --file "${sources[sdist]}" | grep -E 'rust-toolchain|\.so$'; then
  fail "The sdist has a file that it should not have."
fi

# The plugin loads itself into every project, whatever pytest that project has.
try_pytest() {
  "$uv" pip install --quiet --python wheel "$@"
  cat >test_marks.py <<'END'
import pytest, torch
held = []
def test_unmarked(): held.append(torch.ones(1))
@pytest.mark.no_leaks
def test_clean(): torch.ones(1)
@pytest.mark.no_leaks
def test_leaky(): held.append(torch.ones(1))
END
  # An old pytest's rewriting of asserts does not work on a new Python.
  wheel/bin/pytest -q --assert=plain test_marks.py >outcome || true
  { grep LeakError outcome >/dev/null && grep '1 failed, 2 passed' outcome; } || fail "$(cat outcome)"
}

for kind; do
  export TORCHARENA_CACHE=$scratch/$kind-cache
  "$CACHE/python$version/bin/python" -m venv "$kind"
  # uv links torch from its cache, which saves pip unpacking it again.
  "$uv" pip install --quiet --python "$kind" --group="$checkout/pyproject.toml:"{tch,examples}
  torch=$("$uv" pip freeze --quiet --python "$kind" | grep '^torch==')
  # The wheel must need no compiler, nor any other program.
  [[ $kind == wheel ]] && path=/nonexistent expected=0 || path=$PATH expected=1

  SECONDS=0
  PATH=$path "$kind/bin/pip" install --quiet "${sources[$kind]}"
  installed=$SECONDS
  "$uv" pip freeze --quiet --python "$kind" | grep -Fx "$torch" || fail "The $kind changed torch."
  PATH=$path "$kind/bin/torcharena" build-adapter 2>news || fail "$(cat news)"
  ready=$SECONDS
  PATH=$path "$kind/bin/python" digits.py 2>>news | grep accuracy || fail "$(cat news)"
  PATH=$path "$kind/bin/torcharena" doctor | grep -E '^(adapter|self-test)'
  [[ $(grep -c 'compiling an adapter' news) == "$expected" ]] ||
    fail "The $kind should compile $expected adapters: $(cat news)"
  if [[ $kind == wheel ]]; then
    try_pytest pytest==7.2.1 pluggy==1.0.0
  fi
  echo "The $kind runs. It installed in $installed s, and had its adapter after $ready s."
done
