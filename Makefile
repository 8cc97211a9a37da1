# Every target sets up its own environment. All that it needs is Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready

# pip compiles nothing here, which saves minutes, so Python must keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench lock

demo: $(READY)
	$(BIN)/deepwitness demo

test: $(READY) .mlserver/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks

# Needs uv. PyTorch's own CUDA packages are left to pip, since a CPU build has none.
lock:
	uv pip compile pyproject.toml --all-extras --group dev --constraints scripts/lock-constraints.txt \
		--universal --python-version 3.11 --no-header --no-annotate --quiet \
		| grep -Ev '^(nvidia-|cuda-|triton)' > requirements.lock.new
	test -s requirements.lock.new && mv requirements.lock.new requirements.lock
	printf 'mlserver==1.7.0\nonnxruntime\n' | uv pip compile - --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file scripts/mlserver.lock

# The tests' model server needs other versions of some packages, so it has its own environment.
.mlserver/ready: scripts/mlserver.lock
	$(PYTHON) -m venv .mlserver
	.mlserver/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
