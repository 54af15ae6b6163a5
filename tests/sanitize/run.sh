#!/usr/bin/env bash
# Runs the Rust tests and a Python workout under Memcheck, which sees the pool's blocks one by one.
set -euo pipefail
cd "$(dirname "$0")/../.."

FOUND=99
export OMP_NUM_THREADS=1 PYTHONMALLOC=malloc RUST_BACKTRACE=0
memcheck=(valgrind --quiet --error-exitcode=$FOUND --leak-check=full --num-callers=40
  --show-leak-kinds=definite --errors-for-leak-kinds=definite --read-inline-info=no --fair-sched=yes
  --suppressions=tests/sanitize/suppressions.txt)

test_binary() {
  cargo test --locked --release --no-run "$@" 2>&1 | sed -n 's/^ *Executable .*(\(.*\))$/\1/p'
}

# A check that cannot fail proves nothing, so each planted fault must be found.
must_find() {
  local status=0 output
  output=$("${memcheck[@]}" "$unit_tests" --ignored "$1" 2>&1) || status=$?
  if [[ $status != "$FOUND" || $output != *"$2"* ]]; then
    printf '%s\nMemcheck missed the %s.\n' "$output" "$1"
    exit 1
  fi
  echo "Memcheck found the $1."
}

unit_tests=$(test_binary --package torcharena-core)
api_tests=$(test_binary --package torcharena --test api)

# CPython 3.11 derives the integer 0 from an uninitialised digit, which taints all that follows.
# A forked test does not end by exiting, so it must stop at its first error to report it.
"${memcheck[@]}" --undef-value-errors=no --exit-on-first-error=yes \
  "$VIRTUAL_ENV/bin/python" tests/sanitize/workout.py &
python_job=$!
trap 'kill $python_job 2>/dev/null || true' EXIT

must_find planted_leak "777 bytes in 1 blocks are definitely lost"
must_find planted_overrun "0 bytes after a block of size 64"
"${memcheck[@]}" "$unit_tests" --quiet
"${memcheck[@]}" "$api_tests" --quiet
wait $python_job
echo "Memcheck reported nothing else."
