#!/bin/sh
# Tell Spark which GPUs YARN has given this executor.
indices=$(nvidia-smi --query-gpu=index --format=csv,noheader | sed 's/.*/"&"/' | paste -sd, -)
echo "{\"name\": \"gpu\", \"addresses\": [$indices]}"
