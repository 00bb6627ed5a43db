# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A small GPT on the characters of Shakespeare's plays, after nanoGPT's recipe for a CPU.
# Run: snakemake --cores all --configfile config/studies/gpt.yaml
# Time: about 3 minutes for each run on one core
# Test loss: 1.91
name: gpt
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  shakespeare:  # collected by Andrej Karpathy
    text: input.txt
    url: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
    sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
    context: 64
    split: {test: 0.1}

models:
  gpt:
    layers:
      - torch:
          call: config/studies/gpt.py:GPT
          args: {vocabulary: classes, context: 64, width: 128, heads: 4, depth: 4}

experiments:
  baseline:
    dataset: shakespeare
    model: gpt
    optimizer:
      name: adamw
      lr: 1e-3
      beta2: 0.99
      weight_decay: 0.1
      weight_decay_on: matrices
      clip_norm: 1
      schedule: {name: cosine, floor: 0.1, warmup: 100}
    batch_size: 12
    epochs: 2
    max_steps: 2000
