PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Where NVIDIA's driver is seen, this installs the build of torch that runs on it.
FIT_TORCH := $(BIN)/python -m launcher.driver $(shell sed -n 's/^torch==//p' constraints.txt)
# Many tests wait for other processes. tests/conftest.py says which must not run side by side.
WORKERS := --dist loadgroup --numprocesses
# Tests start hundreds of interpreters, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-quick test-cuda test-cuda-all lint format constraints

# Also in an environment that was made elsewhere, such as on a login node without the GPUs' driver.
install: $(INSTALLED)
	@$(FIT_TORCH)

# torch first, so that no package's build pulls in another copy of it.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(FIT_TORCH)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q launcher kernels
	touch $@

# On the CPU, so that it runs the same on a machine with one GPU, or with none.
demo: install
	$(BIN)/pretrain run --recipe recipes/tiny.yaml --nproc 2 --set train.device=cpu

test: install
	$(BIN)/pytest $(WORKERS) 4

# DeepSpeed compiles its NVMe operations for minutes. Doing that first keeps it out of the tests' time limits, and
# a folder of our own keeps out the lock of a build that was once killed.
# PATH is in the order that the trainer leaves it in, since another ninja would build everything again.
test-all: export TORCH_EXTENSIONS_DIR := $(CURDIR)/.venv/extensions
test-all: install
	PATH=$$PATH:$(CURDIR)/$(BIN) DS_ACCELERATOR=cpu $(BIN)/python -c 'from deepspeed.ops import op_builder as ops; ops.PinMemoryBuilder().load(verbose=False); ops.AsyncIOBuilder().load(verbose=False)'
	$(BIN)/pytest $(WORKERS) 4 --all

test-quick: install
	$(BIN)/pytest $(WORKERS) 4 -m 'not slow and not hub'

# torch's CUDA build, on a stand-in for the GPU. The first run downloads it into the user's cache.
test-cuda: install
	$(BIN)/python -m tests.cuda.standin
	$(BIN)/pytest $(WORKERS) 2 tests/cuda $(CUDA_TESTS)

test-cuda-all: CUDA_TESTS := --all
test-cuda-all: test-cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Pins what .venv holds now. The local tag goes, so that torch's CPU and CUDA builds both satisfy the pin.
# Triton goes, because a CUDA build of torch names its own.
constraints:
	{ echo '# The tested versions. `make constraints` rewrites this file from .venv.'; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+.*//; /^triton==/d'; } > constraints.txt
