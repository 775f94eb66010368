PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true
# uv leaves a module to be compiled at its first import, and every later process needs that result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install sky demo ui lint test test-all test-gpu

install: .venv/installed

# pip takes torch, so that its settings choose the build. uv installs the rest minutes sooner.
.venv/installed: pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --no-compile $$(grep -Eo '\b(torch|uv)==[0-9.]+' pyproject.toml)
	"$(BIN)/uv" pip install --quiet --python "$(BIN)/python" --editable ".[dev]"
	touch $@

# SkyPilot holds back packages that MLflow needs, so the tests that parse sky/ give it its own environment.
.venv/sky/installed: | .venv/installed
	"$(BIN)/uv" venv --quiet --allow-existing --python "$(BIN)/python" .venv/sky
	"$(BIN)/uv" pip install --quiet --python .venv/sky "skypilot[aws]==0.14.1"
	touch $@

# `sky` must find the `aws` command, so it starts through a script that puts its own environment first on PATH.
CLOUDS ?= aws,gcp,nebius
sky: install
	"$(BIN)/uv" venv --quiet --seed --allow-existing --python "$(BIN)/python" .venv/skypilot
	"$(BIN)/uv" pip install --quiet --python .venv/skypilot $(if $(findstring azure,$(CLOUDS)),--prerelease allow) "skypilot[$(CLOUDS)]==0.14.1"
	printf '#!/bin/sh\nexport PATH="%s:$$PATH"\nexec sky "$$@"\n' "$(CURDIR)/.venv/skypilot/bin" > "$(BIN)/sky"
	chmod +x "$(BIN)/sky"

demo: install
	"$(BIN)/mlflow" run . --env-manager local

# Flags go in ARGS, as in `make ui ARGS="--store s3"`.
ui: install
	"$(BIN)/nanochat" ui $(ARGS)

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# Three workers keep two cores busy, since many tests wait for a server or a signal.
test: lint .venv/sky/installed
	"$(BIN)/pytest" -n 3 --dist worksteal -m "not slow"

test-all: test
	"$(BIN)/pytest" -n 2 --dist worksteal -m slow

# On a machine with its own torch, `make test-gpu GPU_PYTHON=python3` installs nothing.
GPU_PYTHON ?= $(BIN)/python
STEPS ?= 1 2 3
OUT ?= gpu-report
test-gpu: $(if $(filter command line,$(origin GPU_PYTHON)),,install)
	"$(GPU_PYTHON)" tests/gpu/report.py --steps $(STEPS) --out="$(OUT)" --upstream="$(UPSTREAM)" --settings="$(SETTINGS)"
