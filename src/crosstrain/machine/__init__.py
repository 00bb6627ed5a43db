"""The processors and GPUs that a job finds, and what it uses of them."""
