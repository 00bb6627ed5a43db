"""Small runs of each kind of data, loss and model, for the tests of what uses a trained model."""

import json
import shutil
from contextlib import chdir

import numpy as np
from PIL import Image

from crosstrain.models.model import imported_layers
from harness.lab import Lab
from harness.support import REPOSITORY, run, tiny_study, write_npz
from harness.trained_run import python_of, write_photos

WORDS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "owl", "cod", "ant", "elk")
_LOCK = {"lock": str(REPOSITORY / "envs/torch-import.txt")}
_CHECKPOINTS = """
import sys, torch, transformers as t
torch.manual_seed(0)
size = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
size["initializer_range"] = 0.5
labels = {0: "same", 1: "unsure", 2: "other"}
config = t.BertConfig(vocab_size=9, max_position_embeddings=16, id2label=labels, **size)
t.BertForSequenceClassification(config).save_pretrained("bert")
t.BertTokenizer({word: n for n, word in enumerate(sys.argv[1:])}).save_pretrained("bert")
t.ViTModel(t.ViTConfig(image_size=8, patch_size=4, **size)).save_pretrained("vit")
t.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
"""


def scene(height, width, seed):
    """A red and a blue box on black, and the mask in which they are 1 and 2."""
    random, mask = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for value, left in ((1, width // 8), (2, width // 2)):
        top = random.integers(height // 2)
        mask[top : top + height // 2, left : left + width // 3] = value
    return np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)[mask], mask


def write_scenes(folder, count, height, width):
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        for name, pixels in zip(("images", "masks"), scene(height, width, number), strict=True):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def _study(dataset, layers, **experiment):
    return tiny_study(["torch"], layers=layers, **experiment) | {"datasets": {"toy": dataset}}


def _trained(folder, studies):
    """Each run's folder gets its study's name."""
    lab = Lab(folder, threads=1, reference="torch")
    with chdir(folder):
        configs = {n: lab.config(e, execution={"preset": "stock"}) for n, e in studies.items()}
    for config in configs.values():
        if imported_layers(config.model):
            lab.import_model(config)
    imported = lab.run()
    outcomes = {name: lab.train(each, "torch", evaluate=True) for name, each in configs.items()}
    trained = lab.run()
    for name, outcome in outcomes.items():
        assert outcome.files.evaluation.exists(), imported + trained
        outcome.files.record.parent.rename(folder / name)


def _write_sources(folder):
    shutil.copytree(REPOSITORY / "tests/inference/originals", folder, dirs_exist_ok=True)
    (folder / "text.txt").write_text("abcde" * 200)


def train_own(folder):
    _write_sources(folder)
    write_scenes(folder / "scenes", 20, 24, 48)
    write_npz(folder / "data.npz")
    random, lines = np.random.default_rng(0), ["age,town,old,coastal,any"]
    for number in range(80):
        age, town = random.integers(10, 90), ("Bath", "Hull", "York")[number % 3]
        labels = f"{int(age > 50)},{int(town == 'Hull')},{int(number % 9 > 0)}"
        lines.append(f"{age if number % 7 else ''},{town},{labels}")
    (folder / "people.csv").write_text("\n".join(lines))
    columns = {"features": "age", "categories": "town", "label": ["old", "coastal", "any"]}
    dense, fast = {"dense": {"units": "classes"}}, {"name": "adam", "lr": 0.2}
    own = {"call": "own_job.py:worst", "targets": ["price"], "better": "lower"}
    studies = {
        "masks": _study(
            {"folder": "scenes/images", "masks": "scenes/masks", "size": 32, "fit": "pad"},
            [{"conv": {"filters": "classes", "kernel": 1}}],
            objective="segmentation",
            optimizer=fast,
            epochs=40,
        ),
        "tags": _study(
            {"csv": "people.csv", "columns": columns, "missing": "median", "standardise": True},
            [dense],
            objective="multi_label",
            optimizer=fast,
            epochs=10,
        ),
        "prices": _study(
            {"call": "own_data.py:shop", "pad": {"item ids": 0, "steps": -1}},
            [{"torch": {"call": "own_job.py:Pricer"}}],
            model_inputs=["item ids", "item ids_length", "extra", "price"],
            loss={"output": "loss"},
            metrics={"worst": own},
            eval_batch_size=4,
        ),
        "bigram": _study(
            {"text": "text.txt", "context": 8},
            [{"torch": {"call": "own_job.py:Bigram", "args": {"tokens": "classes"}}}],
            objective="language_model",
            model_inputs=["input", "label"],
            loss={"output": 1},
            optimizer=fast,
            epochs=5,
        ),
        "hinge": _study({"npz": "data.npz"}, ["flatten", dense], loss={"call": "own_job.py:hinge"}),
    }
    _trained(folder, studies)


def train_transformers(folder):
    _write_sources(folder)
    run([python_of("torch-import"), "-c", _CHECKPOINTS, *WORDS], cwd=folder)
    write_photos(folder / "photos", (8, 8, 8), seed=0, classes=("ant", "bee", "cod"))
    pairs = np.random.default_rng(0).choice(WORDS[5:], (40, 2)).tolist()
    rows = ({"a": a, "b": f"{b} ant", "label": "same" if a == b else "other"} for a, b in pairs)
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    studies = {
        "pairs": _study(
            {"jsonl": "pairs.jsonl", "columns": {"text": ["a", "b"]}, "max_tokens": 8},
            [{"huggingface": {"model": "bert", "head": "classification"}}],
        ),
        "photos-run": _study(
            {"folder": "photos", "size": 8},
            [{"huggingface": {"model": "vit", "head": "classification"}}],
            input={"mean": [0.2, 0.3, 0.4], "std": 0.25},
        ),
        "gpt": _study(
            {"text": "text.txt", "context": 8},
            [{"torch": {"call": "own_job.py:tied_gpt", "args": {"tokens": "classes"}, **_LOCK}}],
            objective="language_model",
            epochs=8,
        ),
    }
    _trained(folder, studies)
