name: rmsprop-ema-best-epoch
frameworks: [tensorflow, paddle]
seeds: [0]
datasets:
  sample: {npz: data.npz}
models:
  net:
    layers:
    - conv: {filters: 4, kernel: 3, stride: 2, bias: false, name: stem}
    - batch_norm: {momentum: 0.5}
    - relu
    - avg_pool: {size: 3}
    - flatten
    - dense: {units: classes, name: head}
experiments:
  trace:
    dataset: sample
    model: net
    weights: initial.safetensors
    optimizer:
      name: rmsprop
      lr: 0.01
      clip_norm: 2
      schedule: {name: cosine, warmup: 2}
      groups:
        head:
          name: rmsprop
          lr: 0.005
          rho: 0.8
          momentum: 0.6
          epsilon: 0.001
          weight_decay: 0.05
          weight_decay_on: matrices
    batch_size: 16
    epochs: 8
    shuffle: false
    ema: 0.6
    keep: best
    patience: 2
