# One experiment for each kind of model that a run may have.
name: kinds
frameworks: [torch]
seeds: [1]
timing: false
datasets:
  images: {npz: images.npz}
  topics: {csv: table.csv, tokenizer: tokenizer.json, max_tokens: 8}
models:
  residual:
    layers:
      - conv: {filters: 4, kernel: 3, padding: same, stride: 2, name: stem}
      - residual: &block
          layers:
            - conv: {filters: 4, kernel: 3, padding: 1, bias: false}
            - batch_norm
            - relu
            - conv: {filters: 4, kernel: 3, padding: 1}
      - relu
      - residual: *block
      - relu
      - residual: *block
      - relu
      - max_pool: {size: 2}
      - flatten
      - dropout: {rate: 0.25}
      - dense: {units: classes, name: head}
  backbone:
    layers:
      - torch: {call: "in_torch.py:Backbone"}
      - global_avg_pool
      - dense: {units: classes, name: head}
  reader:
    layers:
      - torch: {call: "in_torch.py:Reader"}
      - token_mean
      - dense: {units: classes, name: head}
  tokens: {layers: [torch: {call: "in_torch.py:Tokens"}]}
  softmax: {layers: [keras: {call: "in_keras.py:classifier", args: {classes: classes}}]}
experiments:
  residual: &usual
    dataset: images
    model: residual
    optimizer: {name: sgd, lr: 0.1}
    batch_size: 20
    epochs: 1
  backbone:
    <<: *usual
    model: backbone
    freeze: [backbone.stem, backbone.norm]
    objective: classification
    loss: in_torch.py:focal
  reader: {<<: *usual, dataset: topics, model: reader}
  tokens: {<<: *usual, model: tokens}
  softmax: {<<: *usual, model: softmax}
