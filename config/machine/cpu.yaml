# The workloads of `crosstrain benchmark` on a CPU. Scores are comparable only while this
# file stands, so a change to it raises `benchmark`, and needs `make machine-answers`.
name: machine
benchmark: 1
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0]
timing: {precision: 0.03, budget: 90}

datasets:
  images: {synthetic: {shape: [32, 32, 3], classes: 10, train: 256, test: 64}}
  vectors: {synthetic: {shape: 512, classes: 10, train: 1024, test: 256}}

models:
  convolutional: # bound by arithmetic
    layers:
      - conv: {filters: 32, kernel: 3, padding: same, bias: false}
      - batch_norm
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 64, kernel: 3, padding: same, bias: false}
      - batch_norm
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 128, kernel: 3, padding: same, bias: false}
      - batch_norm
      - relu
      - global_avg_pool
      - dense: {units: classes}
  depthwise: # bound by memory
    layers:
      - conv: {filters: 32, kernel: 3, padding: same, bias: false, stride: 2}
      - batch_norm
      - silu
      - conv: {filters: 32, kernel: 3, padding: same, bias: false, groups: depthwise}
      - batch_norm
      - silu
      - conv: {filters: 128, kernel: 1, padding: same, bias: false}
      - batch_norm
      - silu
      - global_avg_pool
      - dense: {units: classes}
  dense: # a transformer's feed-forward block
    layers:
      - layer_norm
      - dense: {units: 2048}
      - gelu
      - dense: {units: 512}
      - layer_norm
      - dense: {units: classes}

experiments:
  convolutional:
    dataset: images
    model: convolutional
    optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
    batch_size: 64
    epochs: 1
    execution: {device: cpu, threads: all}
  depthwise:
    extends: convolutional
    model: depthwise
  dense:
    extends: convolutional
    dataset: vectors
    model: dense
    batch_size: 256
