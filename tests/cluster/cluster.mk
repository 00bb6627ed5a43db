.PHONY: test-cluster

# Needs root. To run a part: make test-cluster CLUSTER_TESTS=tests/cluster/test_slurm.py
CLUSTER_TESTS ?= tests

test-cluster: setup-dev
	@tests/cluster/setup
	$(BIN)/pytest -m cluster $(CLUSTER_TESTS)
