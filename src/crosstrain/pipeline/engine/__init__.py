"""The adapter round Snakemake's internals, for whose sake pyproject.toml pins its minor version.

Each function imports what it needs, since Snakemake is slow to load and jobs do not have it.
"""
