VERSION := $(shell cat .python-version)
PYTHON ?= $(shell command -v python$(VERSION) || echo python3)
COMPOSE ?= docker compose
BIN := .venv/bin

.PHONY: serve demo stack stack-demo dashboards test lint bench pins

serve: .venv/run.stamp
	@exec $(BIN)/meter serve $(ARGS)

demo: .venv/run.stamp
	@exec $(BIN)/meter demo $(ARGS)

stack-demo: FILES := -f docker-compose.yml -f deploy/demo.yml
stack stack-demo:
	@sh deploy/secrets.sh
	$(COMPOSE) $(FILES) up --build --detach --wait
	@echo "Grafana: http://127.0.0.1:3000 (user admin; GRAFANA_PASSWORD is in .env)"
	@echo "Clients: export ANTHROPIC_BASE_URL=http://127.0.0.1:8787"

dashboards: .venv/dev.stamp
	$(BIN)/python -m dashboards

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
	uv pip compile --quiet --upgrade --universal --python-version $(VERSION) --all-extras --no-header --no-annotate \
		pyproject.toml -o constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[otel,dev]'
	@touch $@ .venv/run.stamp
