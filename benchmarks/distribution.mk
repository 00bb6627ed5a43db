.PHONY: bench-scaling workloads-servers

bench-scaling: setup
	$(BIN)/python benchmarks/scaling.py $(OPTIONS)

workloads-servers: setup
	$(BIN)/python benchmarks/servers.py --cores $(CORES) $(OPTIONS)
