PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
DEVKIT := 'nuscenes-devkit>=1.2'

.PHONY: demo test test-wheel test-slow test-gpu lint benchmark benchmark-host

demo: .venv/demo-installed
	$(BIN)/qtf demo

# A GPU is hidden from all but test-gpu: the other tests expect a CPU's exact repeats.
test: lint
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# As a user gets it: outside the checkout, and without the devkit.
test-wheel:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(PYTHON) -m venv "$$work/env"; \
	"$$work/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$$work" .; \
	cd "$$work"; \
	env/bin/pip install --quiet "$$(ls *.whl)[rtx]"; \
	env/bin/qtf demo; \
	test -s qtf-run/deploy/model.engine

test-slow: .venv/test-installed
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m slow

# A python3 that already has torch and a TensorRT is used as it is, so that no network is needed.
GPU_PYTHON ?= $(shell python3 -c 'from importlib.util import find_spec as f; \
	print("python3" if f("torch") and (f("tensorrt") or f("tensorrt_rtx")) else "$(BIN)/python")')
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/calibration:$(CURDIR)/export:$(CURDIR)/engines:$(PYTHONPATH)
test-gpu:
	$(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(MAKE) .venv/test-installed)
	$(GPU_PYTHON) -m pytest -m gpu $$(grep -rl --include="*.py" mark.gpu tests)
	$(GPU_PYTHON) -m benchmarks engines $(ARGS)

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -e '.[rtx,devkit,peers]'
	.venv-peers/bin/pip install --no-deps $(DEVKIT)
	.venv-peers/bin/python -m benchmarks $(ARGS)

# The peer here is spconv, which has no build for a later Python.
benchmark-host:
	python3.13 -m venv .venv-host
	.venv-host/bin/pip install --ignore-requires-python --only-binary :all: -e . 'spconv>=2.3'
	.venv-host/bin/python -m benchmarks host

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[rtx]'
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[rtx,devkit,dev]'
	$(BIN)/pip install --no-deps $(DEVKIT)
	touch $@ .venv/demo-installed
