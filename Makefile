CORES ?= all
SLOW_TESTS ?= tests
BIN := .venv/bin
SNAKEFILES := Snakefile workflow

.PHONY: setup setup-dev run test test-slow lint locks schema

setup:
	@scripts/setup

setup-dev:
	@scripts/setup dev

run: setup
	@$(BIN)/crosstrain run config/config.yaml --cores $(CORES)

test: setup-dev
	@scripts/browser
	$(BIN)/pytest -n 2 --dist loadgroup

test-slow: setup-dev
	@scripts/browser
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow and not gpu" $(SLOW_TESTS)

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/snakefmt --check $(SNAKEFILES)
	$(BIN)/snakemake --lint
	scripts/actionlint

# Moves every pin to its newest release. `scripts/lock NAME` only fills in what a list newly asks for.
locks: setup
	UPGRADE=1 scripts/lock

schema: setup
	$(BIN)/python -m crosstrain.study.editor_schema > workflow/schemas/study.schema.json

include $(wildcard tests/*/*.mk benchmarks/*.mk)
