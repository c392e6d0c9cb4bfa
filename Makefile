# Each target makes its own virtual environment, named after the extra that it installs.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := Scripts
ONNXRUNTIME_PYTHON := .venv-onnxruntime/python.exe
else
PYTHON ?= python3
BIN := bin
ONNXRUNTIME_PYTHON := .venv-onnxruntime/bin/python
endif

.PHONY: demo test test-pytorch test-onnxruntime test-install lint docs bench clean
.PRECIOUS: .venv-%/ready

demo: .venv-all/ready
	.venv-all/$(BIN)/python demos/digits.py

test: .venv-test/ready
	.venv-test/$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Compares layers, losses, optimisers and schedules with PyTorch's, over random arguments.
test-pytorch: .venv-bench,test/ready
	.venv-bench,test/$(BIN)/python -m pytest -q benchmarks/parity

# Runs the exported files in ONNX Runtime. It has no build for Python 3.15, so micromamba makes
# it an environment of its own.
test-onnxruntime: .venv-test/ready .venv-onnxruntime/ready
	ONNXRUNTIME_PYTHON=$(ONNXRUNTIME_PYTHON) .venv-test/$(BIN)/python -m pytest -q tests/export

# Installs the last commit outside the checkout, from a wheel and from a git URL, and uses it.
test-install:
	$(PYTHON) .ci/check_install.py

lint: .venv-lint/ready
	.venv-lint/$(BIN)/ruff check .
	.venv-lint/$(BIN)/ruff format --check .
	.venv-lint/$(BIN)/mypy

docs: .venv-docs/ready
	.venv-docs/$(BIN)/mkdocs build --strict

# For part of it: make bench ONLY="fit jit"
bench: .venv-bench/ready
	.venv-bench/$(BIN)/python benchmarks/speed/run.py $(ONLY)

clean:
	rm -rf .venv-* build dist out site

.venv-onnxruntime/ready:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.14 pip
	$(ONNXRUNTIME_PYTHON) -m pip install --quiet "onnxruntime>=1.32"
	touch $@

.venv-%/ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
