.PHONY: release-fixtures release-fixtures-0.2

# RELEASE=DIR names a clone of that release which is already set up.
release-fixtures: setup-dev
	PYTHONPATH=tests $(BIN)/python -m release.make_fixtures $(if $(RELEASE),--checkout $(RELEASE))

release-fixtures-0.2: setup-dev
	PYTHONPATH=tests $(BIN)/python -m release.make_fixtures_0_2 $(if $(RELEASE),--checkout $(RELEASE))
