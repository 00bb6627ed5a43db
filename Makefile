CORES ?= all
BIN := .venv/bin
SNAKEFILES := Snakefile workflow

.PHONY: setup setup-dev run test lint locks

setup:
	@scripts/setup

setup-dev:
	@scripts/setup dev

run: setup
	@$(BIN)/snakemake --cores $(CORES)

test: setup-dev
	@scripts/browser
	$(BIN)/pytest -n 2 --dist loadgroup

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check $(SNAKEFILES)
	$(BIN)/snakemake --lint

locks: setup
	scripts/lock

include $(wildcard tests/*/*.mk benchmarks/*.mk)
