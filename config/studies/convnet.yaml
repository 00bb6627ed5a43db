# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# Four 3×3 convolutions on MNIST, after tensorpack's Keras example.
# Run: snakemake --cores all --configfile config/studies/convnet.yaml
# Time: about a minute an epoch on one core
# Test accuracy: 0.990 after 3 of its 100 epochs
name: convnet
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  mnist: {tfds: mnist}

models:
  convnet:
    layers:
      - conv: {filters: 32, kernel: 3, padding: same}
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 32, kernel: 3, padding: same}
      - relu
      - conv: {filters: 32, kernel: 3, padding: same}
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 32, kernel: 3, padding: same}
      - relu
      - flatten
      - dense: {units: 512, l2: 1e-5}
      - relu
      - dropout: {rate: 0.5}
      - dense: {units: classes, l2: 1e-5}

experiments:
  baseline:
    dataset: mnist
    model: convnet
    input: {mean: 0.5, std: 0.5}
    optimizer:
      name: adam
      lr: 1e-3
      schedule: {name: exponential, steps: 4680, rate: 0.3, staircase: true}
    batch_size: 128
    eval_batch_size: 256
    epochs: 100
