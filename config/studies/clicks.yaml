# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A click model with several inputs and a masked history, on a made-up log.
# Run: snakemake --cores all --configfile config/studies/clicks.yaml
name: clicks
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  log:
    call: config/studies/clicks.py:log
    args: {train: 16000, test: 4000}
    pad: {history: 0}

models:
  clicks:
    layers:
      - keras:
          call: config/studies/clicks.py:build
          args: {width: 16}

experiments:
  baseline:
    dataset: log
    model: clicks
    model_inputs: [item, history, slot, price]
    loss: {call: config/studies/clicks.py:loss, targets: [clicked]}
    metrics:
      right: {call: config/studies/clicks.py:right, targets: [clicked], better: higher}
    optimizer: {name: adam, lr: 1e-2, schedule: {name: cosine, warmup: 20}}
    batch_size: 64
    epochs: 3
