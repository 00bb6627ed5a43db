# Between them, these recipes have every objective, optimizer and schedule. Nothing in a model is
# random, and each epsilon is large enough to show where an optimizer adds it.
name: recipes
frameworks: [torch]
seeds: [3]
timing: false
datasets:
  images: {npz: images.npz, split: {validation: 0.25}}
  numbers: {npz: numbers.npz}
  flags:
    csv: flags.csv
    columns: {features: [a, b, c, d], label: [p, q, r]}
    split: {validation: 0.2}
  scenes: {folder: scenes, masks: masks, split: {validation: 0.2}}
  text: {text: text.txt, context: 8}
  topics: {csv: table.csv, tokenizer: tokenizer.json, max_tokens: 8}
  own: {call: "source.py:examples", draws: 2}
models:
  classifier:
    layers:
      - conv: {filters: 4, kernel: 3, padding: 1, bias: false, l2: 0.05, name: stem}
      - batch_norm: {name: norm}
      - relu
      - global_avg_pool
      - dense: {units: classes, l2: 0.02, name: head}
  segmenter:
    layers:
      - conv: {filters: 4, kernel: 3, padding: 1, bias: false, name: stem}
      - batch_norm: {name: norm}
      - relu
      - conv: {filters: classes, kernel: 1, name: head}
  linear: {layers: [dense: {units: classes, name: head}]}
  bigram: {layers: [torch: {call: "source.py:Bigram", args: {tokens: classes}}]}
  scoring: {layers: [torch: {call: "source.py:Scoring", args: {tokens: classes}}]}
  bag: {layers: [torch: {call: "source.py:Bag", args: {classes: classes}}]}
  scaled: {layers: [torch: {call: "source.py:Scaled"}]}
experiments:
  augmented:
    dataset: images
    model: classifier
    optimizer:
      name: sgd
      lr: 0.2
      momentum: 0.9
      nesterov: true
      weight_decay: 0.05
      weight_decay_on: matrices
      clip_norm: 0.3
      schedule: {name: cosine, warmup: 3, floor: 0.1}
    batch_size: 20
    epochs: 8
    input: {mean: [0.3, 0.4, 0.5], std: 0.25, size: [10, 6]}
    augment: {flip: true, crop: 1, resized_crop: [0.4, 1], mixup: 0.4}
    label_smoothing: 0.1
    class_weights: balanced
    ema: 0.7
    keep: best
    patience: 2
  grouped:
    dataset: images
    model: classifier
    freeze: [stem]
    optimizer:
      name: adamw
      lr: 0.05
      epsilon: 1e-3
      weight_decay: 0.5
      clip_norm: 0.2
      schedule: {name: step, at: [2, {epochs: 2}], rate: 0.5}
      groups:
        head: {name: sgd, lr: 0.3, momentum: 0.5, schedule: {name: linear, steps: 6}}
    batch_size: 20
    micro_batches: 3
    shuffle: false
    class_weights: balanced
    epochs: 3
    max_steps: 8
  regression:
    dataset: numbers
    model: linear
    objective: regression
    optimizer:
      name: rmsprop
      lr: 0.05
      momentum: 0.5
      epsilon: 0.01
      weight_decay: 0.1
      schedule: {name: exponential, steps: 3, rate: 0.5}
    batch_size: 16
    epochs: 3
  multi_label:
    dataset: flags
    model: linear
    objective: multi_label
    optimizer: {name: rmsprop, lr: 0.05}
    augment: {mixup: 0.3}
    batch_size: 16
    epochs: 3
  segmentation:
    dataset: scenes
    model: segmenter
    optimizer: {name: sgd, lr: 0.3, weight_decay: 0.05}
    augment: {flip: true, crop: 2, resized_crop: [0.5, 1]}
    label_smoothing: 0.1
    batch_size: 6
    micro_batches: 2
    epochs: 3
    keep: best
  language_model:
    dataset: text
    model: bigram
    optimizer: {name: adamw, lr: 0.05, epsilon: 1e-3, weight_decay: 0.3, weight_decay_on: matrices}
    label_smoothing: 0.1
    batch_size: 12
    epochs: 2
    max_steps: 10
  padded:
    dataset: topics
    model: bag
    optimizer: {name: sgd, lr: 0.2, momentum: 0.8}
    batch_size: 12
    epochs: 3
  own_loss:
    dataset: own
    model: scaled
    model_inputs: [point, scale]
    loss: {call: "source.py:loss", targets: [wanted]}
    optimizer: {name: adam, lr: 0.05}
    batch_size: 8
    epochs: 3
  returned_loss:
    dataset: text
    model: scoring
    objective: language_model
    model_inputs: [input, label]
    loss: {output: 1}
    optimizer: {name: adam, lr: 0.05, beta1: 0.8, beta2: 0.9}
    batch_size: 12
    epochs: 1
    max_steps: 8
