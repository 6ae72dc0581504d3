PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo docs test test-slow lint wheel

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/.ready
	$(BIN)/python -m ovkjax

# The API reference, from the docstrings: open site/index.html.
docs: $(VENV)/.ready
	$(BIN)/python -m pdoc --docformat google --no-show-source --template-directory docs/template \
		--output-directory site ovkjax ovkjax.sklearn ovkjax.plot ovkjax.datasets

test: $(VENV)/.ready
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.ready
	$(PYTEST) -m slow

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Install the built wheel alone, and run the demo from outside the checkout.
wheel: $(VENV)/.ready
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$away" . >/dev/null; \
	$(PYTHON) -m venv "$$away/env"; cd "$$away"; \
	env/bin/python -m pip install --quiet ./*.whl; \
	env/bin/python -m ovkjax
