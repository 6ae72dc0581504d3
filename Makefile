PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo docs floors h100 newest test test-slow lint wheel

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

# Compile the main jobs for one H100 and for eight, on a machine with no card.
H100_PYTHON ?= $$(.ci/python3.12)
$(VENV)/h100/.ready: pyproject.toml tests/h100/requirements.txt
	$(H100_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r tests/h100/requirements.txt --editable .
	touch $@

h100: $(VENV)/h100/.ready
	JAX_PLATFORMS=cpu $(<D)/bin/python -m pytest -n 2 -rP --noconftest tests/h100/test_h100.py

# Outside the checkout, install the built wheel alone and run the demo, then a part of the tests with
# XLA's usual optimisations, then the demo as installed from the last commit's git URL. WHEEL_PYTHON
# picks the interpreter, and with it the version of JAX.
WHEEL_PYTHON ?= $(PYTHON)
WHEEL_TESTS = -m 'not slow' tests/test_fit.py tests/test_public.py tests/test_sklearn_ridge.py \
	tests/test_pickles.py
wheel: $(VENV)/.ready
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$away" . >/dev/null; \
	$(WHEEL_PYTHON) -m venv "$$away/env"; cp -r tests docs pyproject.toml "$$away"; cd "$$away"; \
	env/bin/python -m pip install --quiet ./*.whl $(PINS); \
	env/bin/python -m ovkjax; \
	env/bin/python -m pip install --quiet matplotlib pandas pytest pytest-xdist $(PINS); \
	env/bin/python -c 'import jax; print("JAX", jax.__version__)'; \
	XLA_FLAGS= env/bin/pytest -n 2 $(WHEEL_TESTS); \
	env/bin/python -m pip install --quiet --no-deps --force-reinstall "git+file://$(CURDIR)"; \
	env/bin/python -m ovkjax

# The same, on the newest JAX.
newest:
	$(MAKE) wheel WHEEL_PYTHON="$$(.ci/python3.12)"

# The same, with each dependency at the oldest version that pyproject.toml allows.
floors:
	$(MAKE) wheel PINS="$$($(PYTHON) -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])' | sed 's/>=/==/g')"
