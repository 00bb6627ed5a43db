name: clipped-nesterov-micro-batches
frameworks: [tensorflow, paddle]
seeds: [0]
datasets:
  sample: {npz: data.npz}
models:
  net:
    layers:
    - conv: {filters: 6, kernel: 3, padding: 1, bias: false, name: stem}
    - batch_norm: {name: stem_norm}
    - relu
    - residual:
        layers:
        - conv: {filters: 10, kernel: 3, stride: 2, padding: 1, bias: false}
        - batch_norm: {momentum: 0.8}
        shortcut:
        - conv: {filters: 10, kernel: 1, stride: 2, bias: false}
    - relu
    - global_avg_pool
    - dense: {units: classes, name: head, l2: 0.01}
experiments:
  trace:
    dataset: sample
    model: net
    weights: initial.safetensors
    optimizer:
      name: sgd
      lr: 0.1
      momentum: 0.8
      nesterov: true
      weight_decay: 0.05
      weight_decay_on: matrices
      clip_norm: 0.7
      schedule: {name: linear, floor: 0.2, warmup: 2}
      groups:
        head:
          name: adamw
          lr: 0.01
          epsilon: 1.0e-05
          weight_decay: 0.5
          weight_decay_on: matrices
          schedule: {name: cosine, floor: 0.3}
    batch_size: 16
    micro_batches: 3
    epochs: 3
    shuffle: false
