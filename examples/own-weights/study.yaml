# Scores weights from keras_model.py and paddle_model.py as they are. Raise `epochs` to fine-tune.
# The steps are in docs/using-models.md.
name: own-weights
frameworks: [tensorflow, paddle]
seeds: [0]
datasets:
  clothes: {sample: fashion-mnist}
models:
  mine:
    layers:
      - conv: {filters: 4, kernel: 3, name: stem}
      # Keras's defaults, which are not crosstrain's.
      - batch_norm: {momentum: 0.99, epsilon: 1e-3, name: norm}
      - relu
      - conv: {filters: 8, kernel: 3, stride: 2, groups: depthwise, name: mix}
      - max_pool: {size: 2}
      - flatten
      - dropout: {rate: 0.2}
      - dense: {units: 16, name: hidden}
      - relu
      - dense: {units: classes, name: head}
experiments:
  from-keras:
    dataset: clothes
    model: mine
    weights: keras.safetensors
    # What the model was fed: here, pixel / 255.
    input: {mean: 0, std: 1}
    optimizer: {name: adam, lr: 1e-3}
    batch_size: 128
    epochs: 0
  from-paddle:
    extends: from-keras
    weights: paddle.safetensors
