PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = In two sentences, why is the sky blue?
PORT = 9997
ENGINES = vLLM,SGLang

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: help run test test-engines lint format bench clean

help:
	@echo 'make run           serve a model and show a reply (MODEL=, PROMPT=, PORT=)'
	@echo 'make test          lint, then run the tests (ARGS= goes to pytest)'
	@echo 'make test-engines  install vLLM and SGLang for the CPU, and test them (ENGINES=, ARGS=)'
	@echo 'make lint          ruff, mypy and the import rules'
	@echo 'make format        let ruff fix and format the code'
	@echo 'make bench         measure xinf beside llama.cpp (ARGS=--help lists the flags)'
	@echo 'make clean         remove the environment and the caches in this folder'

# Passed through the environment, so that the shell leaves their quotes and spaces alone.
export MODEL PROMPT

run: .venv/has-xinf
	@printf '\n> %s\n' "$$PROMPT"
	@exec $(BIN)/xinf run "$$MODEL" "$$PROMPT" --max-tokens 128 --keep-serving $(PORT)

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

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

bench: .venv/has-bench-tools
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .*_cache build dist *.egg-info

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
