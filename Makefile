PYTHON ?= python3
BIN := .venv/bin
STDLIB = $(shell $(BIN)/python -c 'import os; print(os.path.dirname(os.__file__))')

.PHONY: demo test lint image bench

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/crossbeam train --config=lm_tiny --workdir=runs/demo --config.steps=600 \
		--config.data.train='$(STDLIB)/*.py'
	$(BIN)/crossbeam predict --workdir=runs/demo --input='    def ' --max_tokens=400

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

image: .venv/installed
	$(BIN)/pytest -m image

bench: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[peers]'
	$(BIN)/python -m benchmarks.stages
	$(BIN)/python -m benchmarks.step_speed ceiling
	$(BIN)/python -m benchmarks.scalability

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[test]'
	touch $@
