.PHONY: workloads workloads-own bench-large-parity

workloads: setup
	$(BIN)/python benchmarks/workloads.py --cores $(CORES) $(OPTIONS)

workloads-own: setup
	$(BIN)/python benchmarks/own_workloads.py --cores $(CORES) $(OPTIONS)

bench-large-parity: setup
	$(BIN)/python benchmarks/large_parity.py $(OPTIONS)
