.PHONY: zoo

zoo: setup
	$(BIN)/python benchmarks/zoo.py $(OPTIONS)
