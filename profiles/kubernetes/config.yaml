# Each job as a Kubernetes Job in its own image, on one shared volume: docs/kubernetes.md.
executor: kubernetes
jobs: 100
# CLAIM:PATH. It holds the working directory, $CROSSTRAIN_CACHE, the data and crosstrain itself,
# and must be mounted at the same path where Snakemake runs.
kubernetes-persistent-volumes: ["crosstrain:/shared"]
# A timed job asks for all the cores that it will use.
kubernetes-cpu-scalar: 1
latency-wait: 60
# A retried training job goes on from its newest checkpoint.
retries: 5

default-resources:
  # Makes the plugin set limits as well as requests. Kubernetes refuses a GPU without one.
  scale: 0
  # Scratch space only: results go to the volume.
  disk_mb: 4000
  # gpu: 1  # `device: auto` then asks for a GPU; jobs that cannot use one never do
