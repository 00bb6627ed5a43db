.PHONY: release-fixtures

# RELEASE=DIR names a clone of the release that is already set up.
release-fixtures: setup-dev
	PYTHONPATH=tests $(BIN)/python -m release.make_fixtures $(if $(RELEASE),--checkout $(RELEASE))
