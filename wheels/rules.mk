# Builds the manylinux wheels. The Makefile includes this, and docs/releasing.md explains it.

TORCHES ?= 2.10 2.11 2.12 2.13 2.14 2.15 2.16
PYTHONS ?= 3.11 3.12 3.13 3.14
# Downloads only, so checkouts can share it.
CACHE ?= target/cache

PLATFORM := manylinux_2_28_x86_64
DOWNLOADS := $(abspath $(CACHE))
BUILD := $(abspath target/wheels)
TOOLS := $(DOWNLOADS)/tools/bin
GNU := $(DOWNLOADS)/toolchain/bin/x86_64-conda-linux-gnu
CONDA := micromamba create --quiet --yes --channel conda-forge --prefix
# Adapters use only the stable ABI, so those for the oldest Python serve them all.
OLDEST_PYTHON := $(DOWNLOADS)/python3.11
OWN_PYTHON = $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
LOADER := python/torcharena/_loader
LIBRARIES := c10 torch_cpu torch_python
ADAPTERS := $(TORCHES:%=$(BUILD)/adapters/torch-%.so)

.PHONY: wheel wheels sdist
.PRECIOUS: $(DOWNLOADS)/python%/bin/python $(DOWNLOADS)/headers/torch-%
.SECONDARY: $(LIBRARIES:%=$(BUILD)/stand-ins/lib%.so) $(ADAPTERS)

wheel:
	$(MAKE) wheels PYTHONS=$(OWN_PYTHON)

wheels: sdist $(PYTHONS:%=wheel-%)

sdist: $(TOOLS)/.installed
	rm -rf dist
	$(TOOLS)/maturin sdist --out dist

# The adapters join the wheel after maturin has made it, so the source tree never holds any.
# maturin would not check them, but auditwheel does.
wheel-%: sdist $(ADAPTERS) | $(DOWNLOADS)/python%/bin/python $(GNU)-g++
	rm -rf $(BUILD)/$@
	CC=$(GNU)-gcc CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$(GNU)-gcc \
		PYO3_PYTHON=$(DOWNLOADS)/python$*/bin/python $(TOOLS)/maturin build --locked \
		--interpreter $(DOWNLOADS)/python$*/bin/python --target-dir $(BUILD)/cargo-$* \
		--compatibility linux --auditwheel skip --out $(BUILD)/$@/bare
	$(TOOLS)/wheel unpack --dest $(BUILD)/$@ $(BUILD)/$@/bare/*.whl
	cd $(BUILD)/$@/torcharena-*/ && install -D -t torcharena/_loader/adapters $(ADAPTERS)
	$(TOOLS)/wheel pack --dest-dir $(BUILD)/$@ $(BUILD)/$@/torcharena-*/
	PATH="$(TOOLS):$$PATH" auditwheel repair --only-plat --plat $(PLATFORM) \
		$(LIBRARIES:%=--exclude lib%.so) --wheel-dir dist $(BUILD)/$@/*.whl

$(BUILD)/adapters/torch-%.so: $(wildcard crates/torch/shim/* wheels/*) $(LOADER)/compile_flags.txt \
		$(LIBRARIES:%=$(BUILD)/stand-ins/lib%.so) \
		| $(DOWNLOADS)/headers/torch-% $(OLDEST_PYTHON)/bin/python
	mkdir -p $(@D)
	$(GNU)-g++ @$(LOADER)/compile_flags.txt crates/torch/shim/adapter.cpp wheels/old_libstdcxx.cpp \
		-isystem $(DOWNLOADS)/headers/torch-$* \
		-isystem $(DOWNLOADS)/headers/torch-$*/torch/csrc/api/include \
		-isystem $(OLDEST_PYTHON)/include/python3.11 \
		-L $(BUILD)/stand-ins -Wl,--no-as-needed $(LIBRARIES:%=-l%) -ldl -o $@

# An empty library gives an adapter the name to ask for. `import torch` has loaded the real one.
$(BUILD)/stand-ins/lib%.so: | $(GNU)-g++
	mkdir -p $(@D)
	$(GNU)-gcc -shared -Wl,-soname,$(@F) -x c /dev/null -o $@

$(DOWNLOADS)/headers/torch-%: | $(TOOLS)/.installed
	rm -rf $@.whole
	$(TOOLS)/uv pip install --quiet --python $(TOOLS)/python --no-deps --target $@.whole 'torch==$*.*'
	mv $@.whole/torch/include $@
	rm -rf $@.whole

# GCC 12 has C++20, and this sysroot has the platform's glibc. Left alone, conda's GCC would write
# its own folder into all that it links.
$(GNU)-g++:
	$(CONDA) $(DOWNLOADS)/toolchain gxx_impl_linux-64=12 sysroot_linux-64=2.28
	sed -i 's/%{!static:-rpath [^}]*}//' $(DOWNLOADS)/toolchain/lib/gcc/*/*/specs

$(DOWNLOADS)/python%/bin/python:
	$(CONDA) $(DOWNLOADS)/python$* python=$*

$(TOOLS)/.installed: pyproject.toml | $(OLDEST_PYTHON)/bin/python
	test -x $(TOOLS)/python || $(OLDEST_PYTHON)/bin/python -m venv $(dir $(TOOLS))
	test -x $(TOOLS)/uv || $(TOOLS)/python -m pip install --quiet uv
	$(TOOLS)/uv pip install --quiet --python $(TOOLS)/python --group wheels
	touch $@
