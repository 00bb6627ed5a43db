.PHONY: bench-trials bench-originals bench-startup machine-answers

bench-trials: setup
	$(BIN)/python benchmarks/timing/trials.py $(OPTIONS)

bench-originals: setup
	PYTHONPATH=benchmarks $(BIN)/python benchmarks/timing/originals.py $(OPTIONS)

bench-startup: setup
	PYTHONPATH=benchmarks/speed $(BIN)/python benchmarks/timing/startup.py $(OPTIONS)

machine-answers: setup
	$(BIN)/python benchmarks/timing/machine_answers.py
