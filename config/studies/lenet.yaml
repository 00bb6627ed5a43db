# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# LeNet on MNIST, after Analytics Zoo's Spark example.
# Run: snakemake --cores all --configfile config/studies/lenet.yaml
# Time: about a minute an epoch on one core
# Test accuracy: 0.987 after 3 of its 5 epochs
name: lenet
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  mnist: {tfds: mnist}

models:
  lenet:
    layers:
      - conv: {filters: 32, kernel: 5, padding: same, init: {truncated_normal: 0.1}}
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 64, kernel: 5, padding: same, init: {truncated_normal: 0.1}}
      - relu
      - max_pool: {size: 2}
      - flatten
      - dense: {units: 1024, init: {truncated_normal: 0.1}}
      - relu
      - dropout: {rate: 0.5}
      - dense: {units: classes, init: {truncated_normal: 0.1}}

experiments:
  baseline:
    dataset: mnist
    model: lenet
    input: {mean: 0.13066, std: 0.30811}
    optimizer: {name: adam, lr: 1e-3}
    batch_size: 360
    epochs: 5
