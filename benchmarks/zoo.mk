.PHONY: zoo zoo-imports zoo-ports bench-proof

zoo: zoo-imports zoo-ports

zoo-imports: setup
	$(BIN)/python benchmarks/zoo.py $(ONLY) $(OPTIONS)

zoo-ports: setup
	$(BIN)/python benchmarks/zoo_ports.py $(ONLY)

bench-proof: setup
	$(BIN)/python benchmarks/proof.py
