# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# The transfer study on a GPU, also in mixed precision and with XLA.
# Run: snakemake --cores all --configfile config/studies/transfer-gpu.yaml
# Time: not measured, since it has not been run on a GPU
# Test accuracy: not measured
name: transfer-gpu
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  cifar10: {tfds: cifar10}

models:
  resnet50:
    layers:
      - resnet50: {pretrained: true}
      - global_avg_pool
      - dropout: {rate: 0.4}
      - dense: {units: classes}

experiments:
  fine-tuned:
    dataset: cifar10
    model: resnet50
    input: {size: 128, resize: nearest}
    optimizer:
      name: adam
      lr: 5e-4
      schedule: {name: exponential, steps: 50000, rate: 0.96}
    batch_size: 128
    epochs: 10
    execution: {device: gpu}
  frozen:
    extends: fine-tuned
    freeze: [backbone.*]
  fine-tuned-mixed:
    extends: fine-tuned
    precision: mixed_float16
  frozen-mixed:
    extends: frozen
    precision: mixed_float16
  fine-tuned-mixed-xla:
    extends: fine-tuned-mixed
    frameworks: [tensorflow]
    execution: {xla: true}
  frozen-mixed-xla:
    extends: frozen-mixed
    frameworks: [tensorflow]
    execution: {xla: true}
