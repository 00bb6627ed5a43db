.PHONY: bench-data

bench-data: setup
	$(BIN)/python benchmarks/data_scale.py $(OPTIONS)
