# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# Two convolutions and two pools on MNIST, after Paddle's benchmark.
# Run: snakemake --cores all --configfile config/studies/pool-cnn.yaml
# Time: about 1.5 minutes a run on one core
# Test accuracy: 0.989
name: pool-cnn
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  mnist: {tfds: mnist}

models:
  pool-cnn:
    layers:
      - conv: {filters: 20, kernel: 5}
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 50, kernel: 5}
      - relu
      - max_pool: {size: 2}
      - flatten
      - dense: {units: classes, init: {normal: 5.59017e-4}}  # √(2 / (800² × 10))

experiments:
  baseline:
    dataset: mnist
    model: pool-cnn
    input: {mean: 0.5, std: 0.5}
    optimizer: {name: adam, lr: 1e-3}
    batch_size: 128
    epochs: 5
