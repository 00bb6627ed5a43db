"""One module for each kind of job, with its type and its `run`."""
