"""Small Hugging Face checkpoints, and what transformers itself makes of them.

`python checkpoints.py` writes, for each case, how far `by_name` is from that, or its refusal.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from crosstrain import hub
from crosstrain.errors import CrosstrainError
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.torch import by_name
from crosstrain.models.layers.imported import HuggingFace, Timm
from crosstrain.results.records import Vocabulary
from crosstrain.study.experiments import Input
from crosstrain.training.transforms import Preprocessing

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 12, "initializer_range": 0.5}
MOODS = ("positive", "negative", "neutral")
IDS, MASK = torch.tensor([[4, 5, 1, 1]]), torch.tensor([[1, 1, 0, 0]])


def bert(kind=hf.BertForSequenceClassification, labels=MOODS):
    names = {"id2label": dict(enumerate(labels))} if labels else {"num_labels": 3}
    return kind(hf.BertConfig(vocab_size=60, pad_token_id=1, **SMALL, **names)).eval()


def vit(side=8):
    return hf.ViTModel(hf.ViTConfig(image_size=side, patch_size=4, **SMALL)).eval()


def saved(model, change=None):
    folder = Path(f"checkpoint{len(list(Path().glob('checkpoint*')))}")
    model.save_pretrained(folder)
    if change:
        file = folder / "model.safetensors"
        save_file(change(load_file(file)), file, {"format": "pt"})
    return folder


def load(folder, input_spec, head="none", **args):
    layer = HuggingFace(model=str(folder), head=head, args=args)
    model, loading = by_name.load(layer, layer.arguments(len(input_spec.classes)), input_spec)
    return model.eval(), loading


def outcome(found, expected, loading):
    error = float((found - expected).abs().max()) if found.shape == expected.shape else None
    return {"error": error, "notes": " ".join(loading.notes), "must_train": [*loading.must_train]}


def classifier(own, change=None, classes=MOODS, rows=(0, 1, 2), **args):
    """With no `rows`, only the body is to be the checkpoint's."""
    input_spec = InputSpec((4,), Vocabulary(kind="file", size=60, padding=1), tuple(classes))
    model, loading = load(saved(own, change), input_spec, "classification", **args)
    found = model(IDS, attention_mask=MASK)["logits"]
    assert found.shape == (1, len(classes))
    if rows is None:
        return outcome(model.base_model(IDS)[0], own.base_model(IDS)[0], loading)
    ids = IDS * MASK + (1 - MASK) * own.config.pad_token_id
    return outcome(found, own(ids, attention_mask=MASK).logits[:, list(rows)], loading)


def images(processor, side=8, size=(8, 8), **input_spec):
    folder = saved(own := vit(side))
    if isinstance(processor, dict):
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    else:
        processor.save_pretrained(folder)
    model, loading = load(
        folder, InputSpec((3, *size), **{"takes_default_pixels": True} | input_spec)
    )
    pixels = np.random.default_rng(0).integers(0, 256, (1, *size, 3), np.uint8)
    given = Preprocessing(Input(), *loading.normalisation or ((0.0,), (1.0,)))(pixels)
    seen = []
    model.embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.from_numpy(given).permute(0, 3, 1, 2))
    assert own.config.image_size == seen[0].shape[-1]
    expected = hf.AutoImageProcessor.from_pretrained(folder)(pixels[0], return_tensors="pt")
    scale = expected["pixel_values"].abs().max()
    found = outcome(seen[0] / scale, expected["pixel_values"] / scale, loading)
    return found | {"normalisation": loading.normalisation}


def timm(channels=3, **args):
    layer = Timm(model="resnet18.a1_in1k", pretrained=True, args=args)
    hub.fetch(layer.hub_model, None)
    return {"notes": " ".join(by_name.load(layer, args, InputSpec((channels, 32, 32)))[1].notes)}


def prefixed(prefix):
    return lambda tensors: {prefix + name: x for name, x in tensors.items()}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


def without(part):
    return lambda tensors: {name: x for name, x in tensors.items() if part not in name}


def decoder():
    config = hf.GPT2Config(vocab_size=60, n_embd=8, n_layer=1, n_head=2, num_labels=3)
    config.pad_token_id, config.initializer_range = 7, 0.5
    return hf.GPT2ForSequenceClassification(config).eval()


def body(own, change=None):
    model, loading = load(saved(own, change), InputSpec((3, 8, 8)))
    pixels = torch.rand(1, 3, 8, 8)
    return outcome(model(pixels)[0], own(pixels)[0], loading)


KEEP = {"do_resize": False}
CASES = {
    "whole": lambda: classifier(bert()),
    "compiled": lambda: classifier(bert(), prefixed("_orig_mod.")),
    "compiled body": lambda: classifier(bert(), renamed("bert.", "bert._orig_mod.")),
    "wrapped twice": lambda: classifier(bert(), prefixed("module.net.")),
    "wrapped images": lambda: body(vit(), prefixed("module.")),
    "no pooler to read": lambda: body(vit(), without("pooler")),
    "own padding": lambda: classifier(decoder(), classes="012"),
    "sorted": lambda: classifier(bert(), None, sorted(MOODS), (1, 2, 0)),
    "subset": lambda: classifier(bert(), None, ("Negative", "Positive"), (1, 0)),
    "renamed rows": lambda: classifier(
        bert(), None, "abc", (2, 0, 1), id2label={"0": "b", "1": "c", "2": "a"}
    ),
    "unnamed": lambda: classifier(bert(labels=None), classes="abc"),
    "no head": lambda: classifier(bert(hf.BertForMaskedLM), None, sorted(MOODS)[:2], None),
    "other size": lambda: classifier(bert(), None, "ab", None),
    "other names": lambda: classifier(bert(), None, "abc", None),
    "lacks a layer": lambda: classifier(bert(), without("attention.self.key")),
    "lacks a bias": lambda: classifier(bert(), without("classifier.bias")),
    "lacks the pooler": lambda: classifier(bert(), without("pooler")),
    "head elsewhere": lambda: classifier(bert(), renamed("classifier", "old.classifier")),
    "other table": lambda: classifier(bert(), vocab_size=70),
    "half renamed": lambda: classifier(bert(), renamed("bert.encoder", "bert.stack")),
    "usual": lambda: images(hf.ViTImageProcessor(**KEEP, image_mean=[0.485, 0.456, 0.406])),
    "bytes": lambda: images(hf.ViTImageProcessor(**KEEP, do_rescale=False, do_normalize=False)),
    "factor": lambda: images(hf.ViTImageProcessor(**KEEP, rescale_factor=1 / 127.5)),
    "scalars": lambda: images(KEEP | {"image_mean": 0.3, "image_std": 0.2}),
    "defaults": lambda: images(KEEP),
    "offset": lambda: images(hf.EfficientNetImageProcessor(**KEEP, rescale_offset=True)),
    "flipped": lambda: images(hf.MobileViTImageProcessor(**KEEP, do_center_crop=False)),
    "resized": lambda: images(hf.ViTImageProcessor(size={"height": 8, "width": 8}), 8, (20, 13)),
    "cropped": lambda: images(hf.ConvNextImageProcessor(size={"shortest_edge": 16}), 16, (9, 12)),
    "padded": lambda: images(hf.BitImageProcessor(**KEEP, crop_size=16), 16),
    "unknown": lambda: images({"image_processor_type": "MyOwnImageProcessor"}),
    "timm": timm,
    "timm head": lambda: timm(num_classes=3),
    "timm attention": lambda: timm(block_args={"attn_layer": "se"}),
    "timm grey": lambda: timm(channels=1),
}


def attempt(case):
    try:
        with torch.no_grad():
            return case()
    except CrosstrainError as error:
        return {"refusal": str(error)}


if __name__ == "__main__":
    Path("found.json").write_text(json.dumps({name: attempt(c) for name, c in CASES.items()}))
