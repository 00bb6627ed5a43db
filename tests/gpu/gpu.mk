.PHONY: test-gpu gpu-wheels test-gpu-kernels

WHEELS ?= .wheels
DEVICE ?= gpu

test-gpu:
	@WHEELS="$(WHEELS)" DEVICE="$(DEVICE)" tests/gpu/run

gpu-wheels:
	@WHEELS="$(WHEELS)" tests/gpu/gather

# Installs TensorFlow's GPU build, and needs no GPU.
test-gpu-kernels: setup-dev
	$(BIN)/pytest -m kernels tests/gpu
