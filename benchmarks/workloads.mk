.PHONY: workloads

workloads: setup
	$(BIN)/python benchmarks/workloads.py --cores $(CORES) $(OPTIONS)
