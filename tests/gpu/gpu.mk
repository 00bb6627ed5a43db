.PHONY: test-gpu bench-gpu gpu-wheels test-gpu-kernels

WHEELS ?= .wheels
DEVICE ?= gpu
MINUTES ?= 8
GPU_RESULTS ?= results/gpu

test-gpu bench-gpu:
	@WHEELS="$(WHEELS)" DEVICE="$(DEVICE)" MINUTES="$(MINUTES)" GPU_RESULTS="$(GPU_RESULTS)" tests/gpu/run $@

gpu-wheels:
	@WHEELS="$(WHEELS)" tests/gpu/gather

# Installs TensorFlow's GPU build, and needs no GPU.
test-gpu-kernels: setup-dev
	$(BIN)/pytest -m kernels tests/gpu
