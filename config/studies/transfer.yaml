# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A pretrained ResNet-50 on CIFAR-10, after Weights & Biases' hardware benchmark.
# Run: snakemake --cores all --configfile config/studies/transfer.yaml
# Time: on one core, 10 minutes for each 12,000 images frozen; fine-tuning needs a GPU
# Test accuracy: on a fifth of CIFAR-10, 0.53 frozen and 0.79 with the bilinear resize
name: transfer
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2]

datasets:
  cifar10: {tfds: cifar10}

models:
  resnet50:
    layers:
      # Any backbone can stand here by name. docs/importing.md has more, and Keras's preprocessing:
      #   - timm: {model: convnext_tiny, pretrained: true, args: {global_pool: ""}}
      #   - keras: {call: "keras.applications:MobileNetV2", args: {include_top: false}}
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
  frozen:
    extends: fine-tuned
    freeze: [backbone.*]
    cache_features: true
  frozen-bilinear:  # the original's nearest resize costs much accuracy
    extends: frozen
    input: {resize: bilinear}
