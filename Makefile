# Every target but gpu-check and wheel sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# Packages are installed uncompiled, which is quick only if Python may keep what it then compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-oldest sanitize bench tune lint format build compile gpu-check wheel

run: compile  ## the self-check, with a timing
	$(BIN)/python -m fused_rope

test: build  ## the test matrix, on every back end that this machine has
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: build $(VENV)-timm/.ready  ## compile, export, sweeps, machine code, other toolchains, the tools, the docs
	$(PYTEST) -m slow $(ARGS)

test-oldest: build $(VENV)-oldest/.ready  ## the same extension on the oldest torch supported
	$(VENV)-oldest/bin/python -m fused_rope
	$(subst $(BIN),$(VENV)-oldest/bin,$(PYTEST)) $(ARGS) \
	  -k "not (emulated or portable or simde or patched or aotinductor or inductor-True or renamed)" \
	  tests/composition tests/kernels/test_fuzz.py tests/stored

# libstdc++ is loaded early so that ASan can intercept exceptions in a Python that does not link it.
sanitize: build  ## the emulated and CPU kernels under ASan and UBSan
	$(BIN)/python -c 'from tests.support.emulator import build; build(True, True); build(False, True)'
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
	$(PYTEST) --sanitize --capture=sys -m 'kernels and not gpu' tests/kernels $(ARGS)

bench: build
	$(BIN)/python -m bench $(ARGS)

tune: build  ## on a GPU, the sweep of launch choices
	$(BIN)/python -m bench.tune $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.ready
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

gpu-check:  ## offline, with the Python and torch already there
	PYTHON=$(PYTHON) tools/gpu_check.sh $(ARGS)

wheel:  ## a manylinux wheel in dist/, with tools that micromamba fetches
	$(PYTHON) -m tools.wheel $(ARGS)

build: $(VENV)/.ready compile

# For this machine's cards alone, unless the variable says otherwise.
compile: $(VENV)/.can-build
	TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-native}" \
	  $(BIN)/python setup.py --quiet build_ext --inplace

# With no version given, nvcc's wheels are those of the CUDA release that torch has brought.
$(VENV)/.can-build: requirements-build.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-build.txt
	$(BIN)/python -c 'from tools.builder import backend; exit(backend.needs_nvcc_wheels())' || \
	  $(BIN)/python -m pip install --quiet 'cuda-toolkit[nvcc,cccl,crt,nvvm]'
	touch $@

$(VENV)/.ready: requirements-dev.txt $(VENV)/.can-build
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

$(VENV)-oldest/.ready: requirements-dev.txt
	test -x $(VENV)-oldest/bin/python || $(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --quiet --no-compile 'torch==2.11.*' \
	  hypothesis ninja numpy onnx onnxruntime onnxscript parameterized pybind11 pytest pytest-xdist
	touch $@

# Apart from the rest, since torchvision, which timm imports, does not load beside every build of torch.
$(VENV)-timm/.ready: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $(@D) timm \
	  "$$($(BIN)/python -m pip show torch | awk -F '[ .+]' '/^Version/ {print "torchvision==0." $$3 + 15 "." $$4}')"
	touch $@
