.PHONY: bench-timing machine-answers

bench-timing: setup
	$(BIN)/python benchmarks/timing.py $(OPTIONS)

machine-answers: setup
	$(BIN)/python benchmarks/machine_answers.py
