"""Watch a model run, one call of its framework at a time."""
