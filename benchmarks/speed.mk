.PHONY: bench

bench: setup
	$(BIN)/python benchmarks/speed/bench.py $(OPTIONS)
