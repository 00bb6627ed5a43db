# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A small CNN on CIFAR-10 and CIFAR-100, after an Estimator with parameter servers.
# Run: snakemake --cores all --configfile config/studies/simplecnn.yaml
# Time: about 25 s for each 10,000 images of an epoch on one core
# Test accuracy: 0.62 on a fifth of CIFAR-10
name: simplecnn
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  cifar10: {tfds: cifar10}
  cifar100: {tfds: cifar100}

models:
  simplecnn:
    layers:
      - conv: {filters: 64, kernel: 5, padding: same, init: {variance_scaling: {scale: 2, mode: fan_avg}}}
      - relu
      - max_pool: {size: 3, stride: 2, padding: same}
      - conv: {filters: 64, kernel: 5, padding: same, init: {variance_scaling: {scale: 2, mode: fan_avg}}}
      - relu
      - max_pool: {size: 3, stride: 2, padding: same}
      - flatten
      - dense: {units: 512, init: {truncated_normal: 0.1}}
      - relu
      - dense: {units: classes, bias: false, init: {truncated_normal: 0.1}}

experiments:
  cifar10:
    dataset: cifar10
    model: simplecnn
    augment: {flip: true}
    optimizer: {name: adamw, lr: 1e-4, weight_decay: 0}
    batch_size: 64
    epochs: 15
    checkpoint_every: 1000
  cifar100:
    extends: cifar10
    dataset: cifar100
