# Each job as a Slurm job, except environments, images and downloads, which stay on this host.
# Add `--sdm apptainer` for containers. docs/slurm.md shows how a site adapts a copy of this.
executor: slurm
jobs: 100
local-cores: 2
# A shared file system can be slow to show a stamp that a node wrote.
latency-wait: 60

# A retried or requeued training job goes on from its newest checkpoint.
retries: 5
slurm-requeue: true

# Threads, memory, run time and GPUs come from the rules. set-resources changes them for a site,
# and an experiment's execution.resources beats both.
#
# default-resources:
#   slurm_account: lab
#   gpu: 1  # `device: auto` then asks for a GPU; jobs that cannot use one never do
# set-resources:
#   train: {slurm_partition: gpu, mem_mb: 32000, runtime: 720}
