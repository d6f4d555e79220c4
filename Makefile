PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve demo test lint bench pins

serve: .venv/run.stamp
	@exec $(BIN)/meter serve $(ARGS)

demo: .venv/run.stamp
	@exec $(BIN)/meter demo $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# Moves every pin to the newest version that pyproject.toml allows. Needs uv.
pins:
	uv pip compile --quiet --upgrade --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml -o constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[otel,dev]'
	@touch $@ .venv/run.stamp
