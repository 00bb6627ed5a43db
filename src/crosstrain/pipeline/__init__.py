"""What the Snakemake rules need: jobs, their keys and their stamps."""
