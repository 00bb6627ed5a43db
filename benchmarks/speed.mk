.PHONY: bench bench-ports

bench: setup
	$(BIN)/python benchmarks/speed/bench.py $(OPTIONS)

bench-ports: setup
	$(BIN)/python benchmarks/speed/ports.py $(OPTIONS)
