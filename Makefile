PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-exact test-slow test-docs test-ci lint package benchmark device-check

demo: .venv/.examples
	$(BIN)/python examples/digits.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

test-exact: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m exact

test-slow: .venv/.dev
	XLA_FLAGS= $(BIN)/pytest -n 2 --dist worksteal -m slow

test-docs: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m docs

# All that `test`, `test-exact` and `test-docs` run, in one start of pytest.
test-ci: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

package: .venv/.dev
	$(BIN)/python .ci/check_package.py

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks.speed

# The samplers against exact answers, and then the timings, on whatever device JAX finds.
device-check: .venv/.dev
	XLA_FLAGS="$$XLA_FLAGS" $(BIN)/pytest -m "not docs" -k "not at_length" tests/infer/test_tuned_exact.py \
		tests/models/test_exact.py tests/samplers/test_assignments.py
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scale

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not install the test tools.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
