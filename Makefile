# Each target sets up .venv first. DEVICE=cpu or DEVICE=cuda overrides what the machine suggests, and is remembered.
PYTHON ?= python3
DEVICE := $(or $(patsubst .venv/.base-%,%,$(wildcard .venv/.base-*)),auto)
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet --no-input
PYTEST := "$(BIN)/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
BASE := .venv/.base-$(DEVICE)
PACKAGES := batches configs embeddings trainer

.PHONY: demo setup test test-quick lint docs bench wheels
.NOTPARALLEL:

demo: $(BASE) .venv/.demo
	"$(BIN)/jagline" demo

setup: $(BASE) .venv/.extras

test: setup
	$(PYTEST) $(ARGS)

# The packages' own tests that start no process and are not marked slow, and the released interface with its golden curves.
test-quick: setup
	JAGLINE_TEST_QUICK=1 $(PYTEST) -m "not slow" tests/configs tests/batches tests/embeddings tests/trainer \
		tests/integration/test_released.py $(ARGS)

# mypy cannot follow an editable install's folder mapping, so it gets the installed layout as links.
lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p build/lint/jagline
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/lint/jagline/$$package; done
	cd build/lint && "$(BIN)/mypy" --config-file ../../setup.cfg -p jagline
	cd build/lint && "$(BIN)/lint-imports" --no-logo ../../setup.cfg

docs: setup
	"$(BIN)/mkdocs" build

bench: setup
	"$(BIN)/python" benchmarks/run.py $(ARGS)

wheels: setup
	rm -rf dist
	"$(BIN)/python" -m build --quiet --outdir dist .
	"$(BIN)/python" -m build --quiet --outdir dist --wheel cpu

.venv/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jagline needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

# torch and FBGEMM go in before the other dependencies, or pip would choose their CUDA builds on any machine.
$(BASE): setup.cfg | .venv/bin/python
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PIP) --no-deps --editable .
	"$(BIN)/python" -m jagline.trainer.runtime.repair $(DEVICE)
	$(PIP) --editable .
	rm -f .venv/.base-* && touch $@

# What the demo suggests trying next.
.venv/.demo: setup.cfg | $(BASE)
	$(PIP) --editable ".[serve,report]"
	touch $@

.venv/.extras: setup.cfg | $(BASE)
	$(PIP) --editable ".[serve,s3,gcs,azure,delta,iceberg,kafka,valkey,faiss,onnx,text,report,tune,mlflow,sklearn,persia,docs,dev]"
	touch $@
