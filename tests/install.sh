#!/usr/bin/env bash
# Installs the wheel, the sdist and the git repository, or those named, each into a clean venv that
# is never activated, and runs an example outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

checkout=$PWD
python=$(realpath "$VIRTUAL_ENV/bin/python")
uv=$VIRTUAL_ENV/bin/uv
PATH=${PATH//"$VIRTUAL_ENV/bin:"/}
unset VIRTUAL_ENV PYO3_PYTHON
declare -A sources=([wheel]=$(echo "$PWD"/dist/*.whl) [sdist]=$(echo "$PWD"/dist/*.tar.gz) [git]=git+file://$PWD)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m zipfile --extract "${sources[wheel]}" unpacked
libraries=$(find unpacked -name '*.so*')
if [[ $libraries != unpacked/torcharena/_native.*.so || $libraries == *$'\n'* ]] ||
  readelf --dynamic "$libraries" | grep -iE 'cuda|cublas|cudnn|RPATH|RUNPATH'; then
  echo "The wheel has a library, a link to CUDA or a path that it should not have."
  exit 1
fi

(($#)) || set -- wheel sdist git
for kind; do
  "$python" -m venv "$kind"
  # uv links torch from its cache, which saves pip unpacking it again.
  "$uv" pip install --quiet --python "$kind" "$(grep -om1 'torch==[0-9.]*' "$checkout/pyproject.toml")" mlxtend
  "$kind/bin/pip" install --quiet "${sources[$kind]}"
  cp "$checkout/examples/digits.py" .
  "$kind/bin/python" digits.py | grep accuracy
  "$kind/bin/torcharena" doctor | grep self-test
  echo "The $kind installs and runs."
done
