# Every target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
STEPS ?= 1000000
PROFILE ?= release

# torch-sys and PyO3 find torch and Python through these.
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING := 1
# Without cached bytecode, each of the many subprocesses would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VIRTUAL_ENV)/bin
PY := $(BIN)/python
DATA := target/example-data
SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src extension -type f)
EXAMPLE_SOURCES := $(wildcard examples/sparse_solve/*.toml examples/sparse_solve/src/*)

.PHONY: setup demo test test-rust test-python test-slow test-pythons test-install lint \
	bench bench-rust sanitize soak wheel example-digits example-resnet18

setup: $(VENV)/.torcharena

$(VENV)/.dependencies: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(PY) -m pip install --quiet uv
	$(BIN)/uv pip install --group dev
	touch $@

$(VENV)/.torcharena: $(VENV)/.dependencies $(SOURCES)
	$(BIN)/maturin develop --profile $(PROFILE) --locked --uv
	touch $@

$(VENV)/.sparse_solve: $(VENV)/.dependencies $(SOURCES) $(EXAMPLE_SOURCES)
	cd examples/sparse_solve && $(BIN)/maturin develop --locked --uv
	touch $@

demo: setup
	$(PY) examples/digits.py
	$(PY) benches/compare.py --sides stock,arena --rounds 1 fragmenting large-activations

test: test-rust test-python

test-rust: $(VENV)/.dependencies
	cargo test --locked --package torcharena-extension
	cargo test --locked
	cargo test --locked --release
	cargo test --locked --package compile_fail

test-python: setup $(VENV)/.sparse_solve
	$(PY) -m pytest -m "not slow"

# These download models from huggingface.co, or compile with Inductor.
test-slow: setup $(VENV)/.sparse_solve example-digits example-resnet18
	$(PY) -m pytest -m slow

test-pythons: $(VENV)/.dependencies
	tests/pythons.sh

test-install: wheel
	tests/install.sh

lint: $(VENV)/.dependencies
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --features interop
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

bench: setup
	$(PY) benches/overhead.py
	$(PY) benches/compare.py --chart target/performance.svg

bench-rust: $(VENV)/.dependencies
	cargo bench --locked

sanitize: setup
	tests/sanitize/run.sh

soak: setup
	PYTHONPATH=examples $(PY) benches/soak.py $(STEPS)

wheel: $(VENV)/.dependencies
	rm -rf dist
	$(BIN)/maturin build --release --locked --out dist
	$(BIN)/maturin sdist --out dist

example-digits: setup
	$(PY) examples/export_for_rust.py digits $(DATA)
	cargo run --locked --release --example digits $(DATA)/digits.csv

example-resnet18: setup
	$(PY) examples/export_for_rust.py resnet18 $(DATA)
	cargo run --locked --release --example resnet18 $(DATA)
