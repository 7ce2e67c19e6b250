PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint tests docs
.NOTPARALLEL:

demo: .venv/.demo
	$(BIN)/gputrim demo

test: lint tests

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/typecheck
	$(BIN)/lint-imports

tests: .venv/.dev
	scripts/system-packages
	scripts/run-tests

docs: .venv/.dev
	$(BIN)/python scripts/configuration_page.py > docs/configuration.md
	$(BIN)/python scripts/metrics_page.py > docs/metrics.md

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/system-packages python3-venv
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[ray]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ .venv/.demo
