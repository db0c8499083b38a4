PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint package benchmark

demo: .venv/.examples
	$(BIN)/python examples/digits.py

test: .venv/.dev
	$(BIN)/pytest -n 2

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

package: .venv/.dev
	$(BIN)/python .ci/check_package.py

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks.speed

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not install the test tools.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
