PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/transformers-5.17

.PHONY: demo test lint test-oldest test-install

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The cache API differs in the oldest Transformers that we support.
test-oldest: .venv/installed-dev $(OLDEST)
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/python -c "import transformers; assert transformers.__version__ == '5.17.0'"
	PYTHONPATH=$(CURDIR)/$(OLDEST) OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python -m pytest -q -p xdist.plugin --numprocesses 2 --dist loadfile tests/modeling/hosts tests/modeling/native/test_native_*.py

test-install: .venv/installed-dev
	bash .ci/install-check $(CURDIR)/$(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed

$(OLDEST): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ transformers==5.17.0
