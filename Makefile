PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = In two sentences, why is the sky blue?
PORT = 9997
ENGINES = vLLM,SGLang
MARKS = not slow

BIN := .venv/bin
NPM := npm --prefix frontend --silent
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: help run test pytest test-all test-gpu test-engines lint format frontend check-frontend bench bench-gpu clean

help:
	@echo 'make run           serve a model and show a reply (MODEL=, PROMPT=, PORT=)'
	@echo 'make test          lint, check the console, then run the tests (ARGS= goes to pytest)'
	@echo 'make test-all      the same, with the slow tests too'
	@echo 'make test-gpu      test the engine on a GPU, with the torch and transformers of PYTHON='
	@echo 'make test-engines  install vLLM and SGLang for the CPU, and test them (ENGINES=, ARGS=)'
	@echo 'make lint          ruff, mypy and the import rules'
	@echo 'make format        let ruff fix and format the code'
	@echo 'make frontend      format the console, and build it into xinf/web/static (needs Node.js)'
	@echo 'make bench         measure xinf beside llama.cpp (ARGS=--help lists the flags)'
	@echo 'make bench-gpu     measure the engine on a GPU, in the same way'
	@echo 'make clean         remove the environment and the caches in this folder'

# Passed through the environment, so that the shell leaves their quotes and spaces alone.
export MODEL PROMPT

run: .venv/has-xinf
	@printf '\n> %s\n' "$$PROMPT"
	@exec $(BIN)/xinf run "$$MODEL" "$$PROMPT" --max-tokens 128 --keep-serving $(PORT)

test: lint check-frontend pytest

pytest: .venv/has-test-tools .venv/triton
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m '$(MARKS)' $(ARGS)

test-all: MARKS =
test-all: test

test-gpu:
	$(PYTHON) -m pytest --config-file /dev/null --rootdir . --confcutdir tests/gpu tests/gpu $(ARGS)

test-engines: .venv/has-test-tools
	XINF_TEST_ENGINES='$(ENGINES)' $(BIN)/python -m tests.environments $(ARGS)

lint: .venv/has-test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/has-test-tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

frontend: frontend/src/api/schema.d.ts
	$(NPM) run format
	$(NPM) run lint
	$(NPM) run build

check-frontend: frontend/src/api/schema.d.ts
	$(NPM) run lint
	$(NPM) run build -- --outDir node_modules/.build --logLevel warn
	@diff -rq frontend/node_modules/.build xinf/web/static || { \
	  echo "xinf/web/static is not what frontend/ builds. Run 'make frontend', and commit the result."; \
	  exit 1; } >&2

bench: .venv/has-bench-tools
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv .*_cache build dist *.egg-info frontend/node_modules

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "xinf needs Python 3.11 or newer, and '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
	  echo "Name another one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

# The pip that comes with Python may be too old for dependency groups.
.venv/has-xinf: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing into .venv. The first time takes a few minutes.'
	$(INSTALL) --quiet --upgrade pip
	$(INSTALL) --build-constraint constraints.txt --editable .
	@touch $@

.venv/has-%-tools: .venv/has-xinf
	$(INSTALL) --quiet --group $*
	@touch $@

# Apart from the rest, since torch would import it in every process that the tests start.
.venv/triton: .venv/has-xinf
	rm -rf $@
	$(INSTALL) --quiet --no-deps --target $@ triton

frontend/node_modules/.package-lock.json: frontend/package.json frontend/package-lock.json
	@command -v npm >/dev/null || { echo 'The console needs Node.js 20.19 or newer, and npm.'; exit 1; } >&2
	cd frontend && npm ci

# Made anew each time and not committed, so the console is always checked against today's API.
.PHONY: frontend/src/api/schema.d.ts
frontend/src/api/schema.d.ts: .venv/has-xinf frontend/node_modules/.package-lock.json
	$(BIN)/python -m xinf.api.app > frontend/openapi.json
	$(NPM) run types
