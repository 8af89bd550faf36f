# `make quickstart` and `make test` set up $(VENV) on first use.
PYTHON ?= python3
VENV ?= .venv
# Composer pins torch. EXTRAS=lightning gets the newest torch instead.
EXTRAS ?= composer,lightning
PYTEST_ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: quickstart quick oldest test lint install

quickstart: $(INSTALLED)
	$(BIN)/python recipes/quickstart.py

# For everyday work: ruff, and the first test of each file.
quick: $(INSTALLED)
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --no-cache --check .
	$(BIN)/python -m pytest --first-of-each-file $(PYTEST_ARGS)

# The same tests on the oldest Python and libraries that pyproject.toml allows: with no extra, then with all.
OLDEST ?= .venv-oldest
UV := $(OLDEST)/uv/bin/uv
AT_THE_FLOORS := $(UV) pip install --python $(OLDEST)/env --upgrade --resolution lowest-direct \
	-r pyproject.toml "pytest>=8" "pytest-xdist>=3"
QUICK_TESTS := $(OLDEST)/env/bin/python -m pytest --first-of-each-file $(PYTEST_ARGS)
oldest:
	$(PYTHON) -m venv $(OLDEST)/uv
	$(OLDEST)/uv/bin/python -m pip install --quiet uv
	$(UV) venv --clear --python 3.10 $(OLDEST)/env
	$(AT_THE_FLOORS)
	$(QUICK_TESTS) $(addprefix tests/,block losses ops optim rewrite)
	$(AT_THE_FLOORS) --extra composer --extra lightning --extra qlora
	$(QUICK_TESTS)

test: lint
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --no-cache --check .
	$(BIN)/mypy --cache-dir $(VENV)/mypy-cache
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --no-compile --editable ".[$(EXTRAS),dev]"
	touch $@
