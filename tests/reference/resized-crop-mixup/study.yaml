name: resized-crop-mixup
frameworks: [tensorflow, paddle]
seeds: [0]
datasets:
  sample: {npz: data.npz}
models:
  net:
    layers:
    - conv: {filters: 4, kernel: 3, stride: 2}
    - relu
    - avg_pool: {size: 3}
    - flatten
    - dense: {units: classes}
experiments:
  trace:
    dataset: sample
    model: net
    weights: initial.safetensors
    input: {mean: 0.3, std: 0.4}
    augment: {resized_crop: [0.3, 1], mixup: 0.8}
    label_smoothing: 0.1
    class_weights: balanced
    optimizer: {name: sgd, lr: 0.1, momentum: 0.9}
    batch_size: 16
    micro_batches: 2
    epochs: 2
    shuffle: false
