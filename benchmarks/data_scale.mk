.PHONY: bench-data bench-own-data

bench-data: setup
	$(BIN)/python benchmarks/data_scale.py $(OPTIONS)

bench-own-data: setup
	$(BIN)/python benchmarks/own_data_memory.py $(OPTIONS)
