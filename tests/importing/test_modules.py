"""How a model's files are loaded and seeded, and what a language model may not do."""

import pytest
from harness.lab import Lab
from harness.support import tiny_study, write_npz

from crosstrain.results.records import ImportRecord

pytestmark = pytest.mark.xdist_group("modules")

LINEAR = "paddle.nn.Sequential(paddle.nn.Flatten(), paddle.nn.Linear(64, 3))"
FILES = {
    "seeded.py": f"import paddle\npaddle.seed(1)\ndef make():\n    return {LINEAR}\n",
    "built.py": f"import paddle\nMODEL = {LINEAR}\ndef make():\n    return MODEL\n",
    "nets/vision/model.py": "from ..parts import linear\nfrom . import sizes\nmake = linear\n",
    "nets/vision/sizes.py": "",
    "nets/parts.py": f"import paddle\ndef linear():\n    return {LINEAR}\n",
    "text.txt": "to be or not to be, that is the question. " * 20,
    "language.py": """
import paddle

class Mixer(paddle.nn.Layer):
    def __init__(self, sees, classes):
        super().__init__()
        self.table, self.head = paddle.nn.Embedding(classes, 4), paddle.nn.Linear(4, classes)
        self.gate, self.sees = self.create_parameter([1], is_bias=True), sees

    def forward(self, ids):
        x, every = self.table(ids), paddle.ones([8, 8])
        blocks = paddle.concat([paddle.nn.functional.pad(every[:4, :4], pads)
                                for pads in ([0, 0, 0, 4], [0, 0, 4, 0])])
        mask = {"past": every.tril(), "all": every, "blocks": blocks}[self.sees]
        return self.head(x + self.gate * paddle.matmul(mask.astype(x.dtype), x))
""",
}


def language(sees):
    call = {"call": "language.py:Mixer", "args": {"sees": sees, "classes": "classes"}}
    study = tiny_study(layers=[{"paddle": call}], model=sees)
    datasets = {"toy": {"text": "text.txt", "context": 8}}
    return study | {"datasets": datasets, "models": {sees: study["models"]["net"]}}


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("modules"), threads=1)
    write_npz(lab.folder / "data.npz")
    for name, text in FILES.items():
        (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / name).write_text(text)

    def of(file, *seeds):
        study = tiny_study(layers=[{"paddle": {"call": f"{file}:make"}}])
        return lab.import_model(lab.config(study), seeds)

    files = {(f, s): of(f, *s) for f in ("seeded.py", "built.py") for s in ((0, 1, 2), (2, 3))}
    files["package"] = of("nets/vision/model.py", 0)
    files |= {e: lab.import_model(lab.config(language(e))) for e in ("past", "all", "blocks")}
    return files, lab.run()


@pytest.mark.parametrize("file", ["seeded.py", "built.py"])
def test_each_seed_has_its_own_weights_whatever_the_other_seeds_are(imports, file):
    first, second = (
        ImportRecord.read(imports[0][file, seeds].record).weights for seeds in ((0, 1, 2), (2, 3))
    )
    assert len({*first.values(), *second.values()}) == 4
    assert first[2] == second[2]


def test_a_file_with_relative_imports_loads_and_they_are_tracked(imports):
    sources = ImportRecord.read(imports[0]["package"].record).sources
    assert set(map(str, sources)) >= {name for name in FILES if name.startswith("nets/")}


@pytest.mark.parametrize("sees", ["past", "all", "blocks"])
def test_a_language_model_that_sees_its_targets_is_stopped(imports, sees):
    files, printed = imports
    is_refused = f"models.{sees}.layers[0]: the model sees its targets" in printed
    assert is_refused == (sees != "past") != files[sees].record.exists(), printed
