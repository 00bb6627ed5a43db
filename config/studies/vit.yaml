# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A pretrained vision transformer, DINOv2-small, on CIFAR-10.
# Run: snakemake --cores all --configfile config/studies/vit.yaml
# Time: on one core, about 3 minutes for each 3,000 images frozen; fine-tuning needs a GPU
# Test accuracy: 0.63 frozen, on 2,000 training images
name: vit
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  cifar10: {tfds: cifar10}

models:
  dinov2:
    layers:
      - huggingface: {model: facebook/dinov2-small}
      - first_token
      - dense: {units: classes}

experiments:
  frozen:
    dataset: cifar10
    model: dinov2
    input: {size: 112}
    freeze: [backbone]
    cache_features: true
    optimizer: {name: adam, lr: 1e-3}
    batch_size: 128
    epochs: 10
  fine-tuned:
    dataset: cifar10
    model: dinov2
    input: {size: 112}
    optimizer:
      name: adamw
      lr: 5e-6
      weight_decay: 0.01
      groups: {dense1: {name: adam, lr: 1e-3}}
    batch_size: 64
    epochs: 3
