# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A U-Net under cross-entropy and Dice, on made-up scenes of MNIST digits and noise.
# Run: snakemake --cores all --configfile config/studies/segment.yaml
name: segment
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  scenes:
    call: config/studies/segment.py:scenes
    args: {root: data/mnist, train: 2000, test: 500}

models:
  unet:
    layers:
      - torch: {call: config/studies/segment.py:UNet, args: {width: 8}}

experiments:
  baseline:
    dataset: scenes
    model: unet
    objective: segmentation
    model_inputs: [image]
    loss: {call: config/studies/segment.py:loss, targets: [mask]}
    metrics:
      dice: {call: config/studies/segment.py:dice, targets: [mask], better: higher}
    optimizer: {name: adam, lr: 1e-2, schedule: {name: cosine, warmup: 50}}
    batch_size: 16
    epochs: 6
