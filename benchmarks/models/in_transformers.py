"""Small configurations of models that return their own loss, and made-up examples for each."""

from typing import Any

import numpy as np
import transformers

TOKENS, LENGTH = 50, 12
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def pretrained(name: str) -> Any:
    return transformers.AutoModel.from_pretrained(name)


def roberta() -> Any:
    config = transformers.RobertaConfig(vocab_size=TOKENS, num_labels=3, **SMALL)
    return transformers.RobertaForSequenceClassification(config)


def t5() -> Any:
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=TOKENS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def whisper() -> Any:
    each = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()}
    ids = {f"{name}_token_id": n for n, name in enumerate(("pad", "bos", "eos", "decoder_start"))}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "vocab_size": TOKENS}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **ids))


def clip() -> Any:
    text = SMALL | {"vocab_size": TOKENS, "bos_token_id": 0, "eos_token_id": TOKENS - 1}
    vision = SMALL | {"image_size": 32, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
    model = transformers.CLIPModel(config)
    model.register_forward_pre_hook(
        lambda _, a, named: (a, named | {"return_loss": True}), with_kwargs=True
    )
    return model


def segformer() -> Any:
    sizes = {
        "hidden_sizes": [8, 16, 20, 32],
        "depths": [1] * 4,
        "num_attention_heads": [1, 2, 2, 4],
    }
    config = transformers.SegformerConfig(num_labels=3, decoder_hidden_size=16, **sizes)
    return transformers.SegformerForSemanticSegmentation(config)


def examples(fields: list[str], labels: list[int], side: int) -> dict[str, list[Any]]:
    """`labels` is the shape of an example's labels, and `side` that of its image."""
    random = np.random.default_rng(0)

    def example() -> dict[str, Any]:
        mask = np.arange(LENGTH) < random.integers(4, LENGTH + 1)
        ids = np.where(mask, random.integers(4, TOKENS - 1, LENGTH), 1)
        ids[mask.sum() - 1] = TOKENS - 1
        made = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "input_features": random.normal(size=(8, 40)).astype(np.float32),
            "pixel_values": random.normal(size=(3, side, side)).astype(np.float32),
            "labels": random.integers(3, size=labels),
        }
        return {name: made[name] for name in fields}

    return {"train": [example() for _ in range(8)], "test": [example() for _ in range(4)]}
