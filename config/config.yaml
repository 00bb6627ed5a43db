# The default study: one small network on a sample of Fashion-MNIST that ships with crosstrain,
# under both presets. docs/study.md describes every key.
name: quickstart
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  fashion: {sample: fashion-mnist}

models:
  small:
    layers:
      - conv: {filters: 20, kernel: 5}
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 50, kernel: 5}
      - relu
      - max_pool: {size: 2}
      - flatten
      - dense: {units: classes}

experiments:
  tuned:
    dataset: fashion
    model: small
    input: {mean: 0.5, std: 0.5}
    optimizer: {name: adam, lr: 2e-3}
    batch_size: 64
    epochs: 3
    execution: {threads: 1}  # so that two cores train two runs at once
  stock:
    extends: tuned
    execution: {preset: stock}
