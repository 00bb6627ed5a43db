"""Start the workers of a job, here or through Slurm or Spark, and watch them to their end."""
