.PHONY: bench-diff

bench-diff: setup
	$(BIN)/python benchmarks/diff.py
