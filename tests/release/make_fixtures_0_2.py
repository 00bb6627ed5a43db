"""Have version 0.2 write `fixtures-0.2.tar.xz`."""

import json
import shutil

import numpy as np
from harness.support import write_study
from release.make_fixtures import BASE, HERE, OriginalFactory, making, study_of

COMMIT = "66408bc"
TIMING = {"precision": 0.4, "budget": 3}
PLAIN = {key: BASE[key] for key in ("dataset", "batch_size", "epochs", "execution")} | {
    "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9}
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8,
}


def imported(kind, call, **args):
    return {"layers": [{kind: {"call": call, "args": args}}]}


def study_with(models, frameworks=("paddle",), seeds=(0,), timing=False, **changes):
    """Each model has an experiment of its name."""
    experiments = {name: PLAIN | {"model": name} | changes for name in models}
    return study_of(experiments, frameworks, seeds) | {"models": models, "timing": timing}


# It learns slowly, since float32 cannot give a loss near zero to within 1e-5 of itself.
INTERRUPTED = study_with(
    {"base": imported("paddle", "in_paddle.py:Sound")},
    epochs=12,
    optimizer=PLAIN["optimizer"] | {"lr": 0.002},
)


class Maker02(OriginalFactory):
    def start(self, folder, study):
        folder = super().start(folder, study)
        for file in (HERE / "originals").glob("*.py"):
            if file.name in json.dumps(study):
                shutil.copy(file, folder)
        return folder

    def finish(self, name, study):
        self.run_study(self.start(self.kept / name, study))

    def typed(self):
        study = study_of({"base": BASE}, frameworks=("tensorflow", "paddle"))
        self.finish("typed", study | {"timing": TIMING})

    def imports(self):
        models = {
            "paddle": imported("paddle", "in_paddle.py:Sound"),
            "keras": imported("keras", "in_keras.py:sound"),
            "seeded": imported("paddle", "seeded_paddle.py:build"),
        }
        self.finish("imported", study_with(models, seeds=(0, 1)))
        self.finish(
            "counting", study_with({"counting": imported("paddle", "in_paddle.py:Counting")})
        )
        study = study_with({"full": imported("torch", "in_torch.py:Normalising")}, ("torch",))
        study["experiments"]["mixed"] = {"extends": "full", "precision": "mixed_float16"}
        study["models"]["typed"] = study_of({})["models"]["every_layer"]
        study["experiments"]["typed"] = {"extends": "mixed", "model": "typed"}
        self.finish("precisions", study)

    def language(self):
        llama = {"model": "./llama", "pretrained": False, "head": "language_model"}
        models = {
            "decoder": imported("torch", "in_torch.py:Decoder", vocabulary="classes"),
            "llama": {"layers": [{"huggingface": llama}]},
        }
        study = study_with(models, ("torch", "paddle"))
        study["datasets"] = {"toy": {"text": "text.txt", "context": 8, "split": {"test": 0.2}}}
        folder = self.start(self.kept / "language", study)
        (folder / "data.npz").unlink()
        words = np.random.default_rng(0).choice(["red", "green", "blue", "and", "then"], 100)
        (folder / "text.txt").write_text(" ".join(words))
        (folder / "llama").mkdir()
        (folder / "llama/config.json").write_text(json.dumps(LLAMA))
        self.run_study(folder)

    def misread(self):
        """Version 0.2 read the first three of these datasets wrongly, and the others rightly."""
        layers = ["flatten", {"dense": {"units": "classes"}}]
        table = {
            "columns": {"features": ["area", "rooms"], "label": "kind"},
            "split": {"test": 0.25},
        }
        datasets = {
            "series": {"npz": "series.npz"},
            "quoted": {"csv": "quoted.tsv"} | table,
            "thousands": {"csv": "thousands.csv"} | table,
            "pixels": {"npz": "pixels.npz"},
            "tabs": {"csv": "tabs.tsv"} | table,
            "commas": {"csv": "commas.csv"} | table,
        }
        study = study_with({"net": {"layers": layers}}) | {"datasets": datasets}
        study["experiments"] = {n: PLAIN | {"model": "net", "dataset": n} for n in datasets}
        folder = self.start(self.kept / "misread", study)
        random, labels = np.random.default_rng(0), np.arange(40) % 2
        for name, x in (
            ("series", 0.501 + random.normal(0, 1e-4, (40, 10, 3))),
            ("pixels", random.integers(0, 256, (40, 6, 6)) / 255),
        ):
            x = x.astype(np.float32)
            parts = {"x_train": x[:30], "y_train": labels[:30], "x_test": x[30:]}
            np.savez(folder / f"{name}.npz", **parts, y_test=labels[30:])
        for name, gap, areas, notes in (
            ("quoted.tsv", "\t", ["0.5", "1.5"], {5: '" opens', 16: 'closes "'}),
            ("tabs.tsv", "\t", ["0.5", "1.5"], {}),
            ("thousands.csv", ";", ["950", "1.250"], {}),
            ("commas.csv", ";", ["0,5", "1,5"], {}),
        ):
            rooms = "2.5" if gap == "\t" else "2,5"
            rows = [("note", "area", "rooms", "kind")]
            rows += [(notes.get(n, "none"), areas[k], rooms, "ab"[k]) for n, k in enumerate(labels)]
            (folder / name).write_text("".join(gap.join(row) + "\n" for row in rows))
        (folder / "data.npz").unlink()
        write_study(folder, study)
        self.run_study(folder)


def main():
    with making(COMMIT, Maker02) as maker:
        maker.typed()
        maker.imports()
        maker.language()
        maker.misread()
        maker.interrupted(INTERRUPTED)
        maker.write_archive("fixtures-0.2.tar.xz")


if __name__ == "__main__":
    main()
