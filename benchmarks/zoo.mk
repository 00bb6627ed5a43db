.PHONY: zoo bench-proof

zoo: setup
	$(BIN)/python benchmarks/zoo.py $(OPTIONS)

bench-proof: setup
	$(BIN)/python benchmarks/proof.py
