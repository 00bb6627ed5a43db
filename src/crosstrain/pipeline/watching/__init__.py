"""Follow an invocation's jobs, and tell the user of them in place of Snakemake."""
