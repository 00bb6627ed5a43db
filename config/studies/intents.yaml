# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A pretrained sentence encoder sorts bank customers' questions into 77 intents.
# Run: snakemake --cores all --configfile config/studies/intents.yaml
# Time: on one core, about 3 minutes for each framework frozen; fine-tuning takes hours without a GPU
# Test accuracy: 0.92 frozen
name: intents
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  banking77:  # by Casanueva, Temčinas, Gerz, Henderson and Vulić (PolyAI), under CC BY 4.0
    csv:
      train:
        url: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/train.csv
        sha256: b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b
      test:
        url: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/test.csv
        sha256: d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d
    columns: {text: text, label: category}
    tokenizer: sentence-transformers/all-MiniLM-L6-v2
    max_tokens: 32

models:
  minilm:
    layers:
      - huggingface: {model: sentence-transformers/all-MiniLM-L6-v2}
      - token_mean
      - dense: {units: classes}

experiments:
  frozen:
    dataset: banking77
    model: minilm
    freeze: [backbone]
    cache_features: true
    optimizer: {name: adam, lr: 3e-3}
    batch_size: 64
    epochs: 10
  fine-tuned:
    dataset: banking77
    model: minilm
    optimizer:
      name: adamw
      lr: 5e-5
      weight_decay: 0.01
      groups: {dense1: {name: adam, lr: 3e-3}}
    batch_size: 32
    epochs: 3
