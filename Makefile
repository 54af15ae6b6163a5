# Every target does its own set-up: in $(VENV), or in $(CACHE) for those about wheels.
PYTHON ?= python3
VENV ?= .venv
STEPS ?= 1000000
SECONDS ?= 1200
PROFILE ?= extension
# What `make test-matrix` runs: a Python, a torch, and the core files, the CUDA tests or the rest.
MATRIX ?= 3.11/2.10/core 3.11/2.11/whole 3.11/2.12/core 3.11/2.13/core 3.11/2.14/core \
	3.11/2.15/whole 3.11/2.16/whole 3.12/2.16/core 3.13/2.16/core 3.14/2.16/core \
	3.12/2.11/cuda 3.14/2.16/cuda
INSTALLS ?= wheel sdist git
# Arguments with which pytest chooses among the Python tests.
TESTS ?=

# torch-sys and PyO3 find torch and Python through these.
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
# Without cached bytecode, each of the many subprocesses would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VIRTUAL_ENV)/bin
PY := $(BIN)/python
DATA := target/example-data
SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src crates -type f)
MATRIX_PYTHONS := $(sort $(foreach cell,$(MATRIX),$(firstword $(subst /, ,$(cell)))))
EXAMPLE_SOURCES := $(wildcard examples/sparse_solve/*.toml examples/sparse_solve/src/*)

.PHONY: setup demo docs test test-rust test-python test-cuda test-slow test-matrix test-wheels \
	show-matrix test-pythons test-install lint lint-workflows bench bench-rust sanitize soak \
	stress sweep example-digits example-resnet18

setup: $(VENV)/.dependencies $(VENV)/.torcharena

include wheels/rules.mk

# Enough for `make demo`.
$(VENV)/.basics: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(PY) -m pip install --quiet uv
	$(BIN)/uv pip install --group build --group tch --group examples
	touch $@

$(VENV)/.dependencies: $(VENV)/.basics
	$(BIN)/uv pip install --group dev
	touch $@

# With no group named, maturin would install `dev`.
$(VENV)/.torcharena: $(VENV)/.basics $(SOURCES)
	$(BIN)/maturin develop --profile $(PROFILE) --locked --uv --group build
	$(BIN)/torcharena build-adapter
	touch $@

$(VENV)/.sparse_solve: $(VENV)/.dependencies $(SOURCES) $(EXAMPLE_SOURCES)
	cd examples/sparse_solve && $(BIN)/maturin develop --locked --uv
	touch $@

demo: $(VENV)/.torcharena
	$(PY) examples/container.py
	$(PY) examples/digits.py
	$(PY) examples/fit.py
	$(PY) benches/compare.py --sides stock,arena --rounds 1 fragmenting large-activations

test: test-rust test-python

test-rust: $(VENV)/.dependencies
	cargo test --locked --package torcharena-core --package torcharena-torch
	cargo test --locked --package torcharena-python
	cargo test --locked --package torcharena
	cargo test --locked --package torcharena --release
	cargo test --locked --package compile_fail

test-python: setup $(VENV)/.sparse_solve
	$(PY) -m pytest -m "not slow" $(TESTS)

# On a GPU if there is one, and otherwise on a test double of CUDA.
test-cuda: setup
	tests/cuda/with-cuda $(PY) -m pytest tests/cuda
	tests/cuda/with-cuda cargo test --locked --package torcharena --test devices -- --ignored

# These download models from huggingface.co, or compile with Inductor.
test-slow: setup $(VENV)/.sparse_solve example-digits example-resnet18
	$(PY) -m pytest -m slow

test-matrix:
	$(MAKE) wheels PYTHONS="$(MATRIX_PYTHONS)"
	$(MAKE) test-wheels

# Tests the wheels that are in dist/ already.
test-wheels: $(TOOLS)/.installed $(MATRIX_PYTHONS:%=$(DOWNLOADS)/python%/bin/python)
	CACHE=$(DOWNLOADS) tests/matrix.sh $(MATRIX)

show-matrix:
	@echo $(MATRIX)

test-pythons:
	$(MAKE) test-matrix MATRIX="$(PYTHONS:%=%/$(lastword $(TORCHES))/whole)"

test-install: wheel
	CACHE=$(DOWNLOADS) tests/install.sh $(OWN_PYTHON) $(INSTALLS)

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --package torcharena --all-targets -- -D warnings
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --package torcharena --no-deps --features interop,tch/doc-only
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(PY) -m mypy.stubtest torcharena._native

docs: $(VENV)/.dependencies
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint-workflows: $(DOWNLOADS)/actionlint/bin/actionlint
	PATH="$(<D):$$PATH" actionlint

$(DOWNLOADS)/actionlint/bin/actionlint:
	$(CONDA) $(DOWNLOADS)/actionlint actionlint shellcheck

bench: setup
	$(PY) benches/overhead.py
	tests/cuda/with-cuda $(PY) benches/device_overhead.py
	$(PY) benches/scaling.py
	$(PY) benches/paging.py
	$(PY) benches/spilling.py
	$(PY) benches/profiling.py
	$(PY) benches/serving.py
	$(PY) benches/compare.py --chart target/performance.svg

bench-rust: $(VENV)/.dependencies
	cargo bench --locked

sanitize: setup
	tests/sanitize/run.sh

soak: setup
	PYTHONPATH=examples $(PY) benches/soak.py $(STEPS)

stress: setup
	$(PY) tests/stress/run.py --seconds $(SECONDS)

sweep: setup
	$(PY) tests/python/sweep.py

example-digits: setup
	$(PY) examples/export_for_rust.py digits $(DATA)
	cargo run --locked --package torcharena --release --example digits $(DATA)/digits.csv

example-resnet18: setup
	$(PY) examples/export_for_rust.py resnet18 $(DATA)
	cargo run --locked --package torcharena --release --example resnet18 $(DATA)
