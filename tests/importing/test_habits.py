"""Purity and the rehearsal: harmless habits import, and the others are refused by their cause."""

import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from harness.lab import Lab
from harness.support import tiny_study

from crosstrain.results.records import ImportRecord

ORIGINALS = Path(__file__).with_name("originals")
COMMON = ["CachedMask", "StoredAttention", "LoggingCounter"]
HARMLESS = {
    "keras": [*COMMON, "TrueBackward"],
    "paddle": [*COMMON, "LoggingHook", "Sparse"],
    "torch": [
        *COMMON,
        "LoggingHook",
        "TrueBackward",
        "WeightNorm",
        "Lazy",
        "Sparse",
        "IntBuffer",
        "Large",
    ],
}
STATE = ": this changes as the model runs, and its results depend on it"
HOOK = "{line}: a hook that changes a gradient"
BACKWARD = "a hand-written backward pass that is not the gradient of its forward pass"
DRAWS = "{line}: it draws from Python's or NumPy's generator"
OWN_GENERATOR = "self.generator: it draws from a random generator of its own"
OVERRIDES = "{line}: it overrides %s, but the experiment sets the loss"
PATH = "on a batch of %s.*it takes another path for a batch of this size"
HIDDEN = "step 7 of the rehearsal.*it keeps state between passes"
BY_SEED = "differs from seed to seed"
# Only purity can see those that change late or seldom, and only the rehearsal sees `Hidden` and
# the branches. `MaskingHook` does not survive a copy, so only a true original has it.
HARMFUL = {
    "keras": {
        "LateCounter": f"self.steps{STATE}",
        "StraightThrough": f"{{line}}: _clipping: {BACKWARD}",
        "ComputeLoss": OVERRIDES % "compute_loss",
        "TrainStep": OVERRIDES % "train_step",
        "FirstBatch": "bias: the model sets it from its first batch",
        "BatchOfOne": PATH % "1 in training",
        "LargeBranch": PATH % "16 in training",
    },
    "paddle": {
        "LateCounter": f"self.steps{STATE}",
        "OwnGenerator": OWN_GENERATOR,
        "MaskingHook": HOOK,
        "ClippingHook": HOOK,
        "BatchOfOne": PATH % "1 in training",
        "LargeBranch": PATH % "16 in training",
        "Hidden": HIDDEN,
        "SeededConstant": BY_SEED,
    },
    "torch": {
        "LateCounter": f"self.steps{STATE}",
        "Window": f"self.steps{STATE}",
        "Epochs": f"self.epochs{STATE}",
        "Global": f"habits_torch.py's STEPS{STATE}",
        "ClassAttribute": f"ClassAttribute.count{STATE}",
        "Closure": f"self.middle's calls{STATE}",
        "Iterator": f"self.scales.*{STATE}",
        "History": f"self.history.*{STATE}",
        "NormCounter": f"self.norm.num_batches_tracked{STATE}",
        "OwnGenerator": OWN_GENERATOR,
        "NewGenerator": DRAWS,
        "DrawInEvaluation": DRAWS,
        "Reseeding": "it sets a seed as it runs",
        "FirstBatch": "b.bias: the model sets it from its first batch",
        "MaskingHook": HOOK,
        "ClippingHook": HOOK,
        "StraightThrough": f"{{line}}: _Clamp.backward: {BACKWARD}",
        "BatchOfOne": PATH % "1 in training",
        "LastTestBatch": PATH % "7 in evaluation",
        "FailsOnOne": "on a batch of 1 in training, the model's own code failed.*`batch_size`",
        "LargeBranch": PATH % "16 in training",
        "Hidden": HIDDEN,
        "SeededConstant": BY_SEED,
    },
}


def is_large(name):
    return name.startswith("Large")


def cases(table):
    for kind, names in table.items():
        for name in names:
            marks = [pytest.mark.xdist_group(f"habits-{kind}-{is_large(name)}")]
            marks += [pytest.mark.slow] if kind != "paddle" or is_large(name) else []
            yield pytest.param(kind, name, marks=marks)


def write_table(folder, train):
    x = np.random.default_rng(0).normal(size=(train + 23, 4)).astype(np.float32)
    y = x[:, :3].argmax(1)
    np.savez(folder / "data.npz", x_train=x[23:], y_train=y[23:], x_test=x[:23], y_test=y[:23])


def study_of(kind, name):
    study = tiny_study(layers=[{kind: {"call": f"habits_{kind}.py:{name}"}}], model=name)
    return study | {"models": {name: study["models"]["net"]}}


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    @cache
    def of(kind, table, large):
        lab = Lab(tmp_path_factory.mktemp("habits"), threads=1)
        shutil.copy(ORIGINALS / f"habits_{kind}.py", lab.folder)
        # Batches of 16 end with one example for the harmful models, and with 7 of the test split.
        write_table(lab.folder, 33 if table == "harmful" else 35)
        names = (HARMFUL if table == "harmful" else HARMLESS)[kind]
        names = [name for name in names if is_large(name) == large]
        files = {n: lab.import_model(lab.config(study_of(kind, n)), seeds=(0, 1)) for n in names}
        return files, lab.run()

    return of


@pytest.mark.parametrize(("kind", "name"), list(cases(HARMLESS)))
def test_a_harmless_habit_imports(imports, kind, name):
    files, printed = imports(kind, "harmless", is_large(name))
    assert files[name].record.exists(), printed
    record = ImportRecord.read(files[name].record)
    assert record.proof(name).failure is None
    rehearsed = {each.quantity for each in record.comparisons if "rehearsal" in each.quantity}
    wanted = ("logits", "gradient", "predict_logits")
    assert rehearsed >= {f"rehearsal_{each}_float64" for each in wanted}


@pytest.mark.parametrize(("kind", "name"), list(cases(HARMFUL)))
def test_a_harmful_habit_is_refused_by_its_cause(imports, kind, name):
    files, printed = imports(kind, "harmful", is_large(name))
    assert not files[name].record.exists()
    [said] = re.findall(rf"models\.{name}\.layers\[0\]: .*(?:\n .*)*", printed)
    lines = (ORIGINALS / f"habits_{kind}.py").read_text().splitlines()
    number = next((n for n, line in enumerate(lines, 1) if line.endswith(f"# {name}")), None)
    cause = HARMFUL[kind][name].format(line=f"habits_{kind}.py:{number}")
    assert re.search(cause, said, re.S), said
