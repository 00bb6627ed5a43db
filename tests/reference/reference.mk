.PHONY: oracle

# To write a new trace's answers: make oracle ORACLE_ARGS="--write tests/reference/NAME"
ORACLE_ENV ?= .venv/oracle
ORACLE_ARGS ?=

oracle: $(ORACLE_ENV)/installed
	$(ORACLE_ENV)/bin/python tests/reference/oracle.py $(ORACLE_ARGS)

$(ORACLE_ENV)/installed: tests/reference/requirements.txt | setup
	$(BIN)/python -m venv --clear $(ORACLE_ENV)
	$(ORACLE_ENV)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@
