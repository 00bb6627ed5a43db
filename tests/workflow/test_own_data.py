"""When a dataset's own code runs again, and what follows from that."""

import hashlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from harness.support import crosstrain, tiny_study, trained, write_study

from crosstrain import workspace
from crosstrain.environments import interpreter
from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Placement
from crosstrain.pipeline.plan import Plan
from crosstrain.results.stamps import write_stamp
from crosstrain.study.loading import load_study

DATA = """
import os
from pathlib import Path

import numpy as np
from scaling import scale


def examples(root="scans", shift=0):
    offset = float(Path("offset.txt").read_text()) if Path("offset.txt").exists() else 0
    offset += shift + float(os.environ.get("SCANS_OFFSET", 0))
    splits = {}
    for split in ("train", "test"):
        files = sorted(Path(root, split).glob("*.npy"))
        splits[split] = [(scale(np.load(f)) + offset, int(f.name[0])) for f in files]
    return splits
"""
DENSE = [{"dense": {"units": "classes"}}]


def configure(seeds=(0,), **dataset):
    study = tiny_study(seeds=seeds, layers=DENSE, batch_size=4, execution={"threads": 1})
    write_study(Path(), study | {"datasets": {"toy": {"call": "data.py:examples"} | dataset}})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "a study").mkdir()
    monkeypatch.chdir(folder)
    rng = np.random.default_rng(0)
    for split, count in (("train", 12), ("test", 6)):
        Path("scans", split).mkdir(parents=True)
        for index in range(count):
            np.save(f"scans/{split}/{index % 3}-{index:02}.npy", rng.random(5, np.float32))
    Path("data.py").write_text(DATA)
    Path("scaling.py").write_text("def scale(x):\n    return x * 2\n")
    configure()
    workspace.create_workspace()
    return folder


def planned():
    plan = Plan(load_study(Path("study.yaml")), "")
    plan.sources.save()
    return plan.of_stage("prepare")[0]


def is_due():
    return planned().is_pending


def prepare():
    spec = planned().spec
    spec.job.note_what_is_absent()
    write_stamp(spec.stamp, spec.key, spec.content, spec.job.run(Placement()))
    assert not is_due()


def append(file, text):
    Path(file).write_text(Path(file).read_text() + text)


def test_all_that_the_code_read_is_in_the_key_and_nothing_else(folder, monkeypatch):
    prepare()
    shutil.copytree(folder, kept := folder.with_name("kept"))
    one = Path("scans/train/0-00.npy")
    changes = {
        "code": lambda: append("data.py", "# more"),
        "a local module": lambda: append("scaling.py", "# more"),
        "a deleted module": lambda: Path("scaling.py").unlink(),
        "args": lambda: configure(args={"shift": 1}),
        "a file, at its old size": lambda: np.save(one, np.load(one) + 1),
        "a new file": lambda: shutil.copy(one, one.with_stem("0-99")),
        "a deleted file": one.unlink,
        "a deleted split": lambda: shutil.rmtree("scans/test"),
        "every file renamed": lambda: [
            f.rename(f.with_stem(f"{f.stem}x")) for f in list(Path().glob("scans/*/*"))
        ],
        "a file that it looked for": lambda: Path("offset.txt").write_text("1"),
    }
    for number, (name, change) in enumerate(changes.items()):
        monkeypatch.chdir(shutil.copytree(kept, folder.with_name(str(number))))
        assert not is_due(), "the study was only moved"
        change()
        assert is_due(), name
    monkeypatch.chdir(folder)
    for file in (one, Path("data.py")):
        file.write_bytes(file.read_bytes())
    Path("notes.py").write_text("")
    assert not is_due()
    monkeypatch.setenv("SCANS_OFFSET", "1")
    assert is_due()


def test_absent_data_stands_until_the_code_changes(monkeypatch, tmp_path):
    Path("offset.txt").write_text("1")
    prepare()
    Path("offset.txt").rename("away")
    assert is_due(), "an optional file is not the data"
    Path("away").rename("offset.txt")
    shutil.rmtree("scans")
    assert not is_due()
    with monkeypatch.context() as collaborator:
        collaborator.setenv("CROSSTRAIN_CACHE", str(tmp_path / "another cache"))
        assert not is_due()
    append("scaling.py", "# more")
    assert is_due()
    with pytest.raises(CrosstrainError, match=r"datasets\.toy"):
        prepare()


def test_data_that_is_partly_absent_stands_only_if_the_code_fails_without_it():
    np.save("scans/mean.npy", np.zeros(5, np.float32))
    append("scaling.py", "import numpy\nnumpy.load('scans/mean.npy')\n")
    prepare()
    before = {file: file.read_bytes() for file in Path().glob("results/tiny/data/*/*.npy")}
    shutil.rmtree("scans/train")
    shutil.rmtree("scans/test")
    assert is_due()
    prepare()
    assert before
    assert before == {file: file.read_bytes() for file in before}


def test_a_secret_stays_out_of_the_results(monkeypatch):
    monkeypatch.setenv("SCANS_OFFSET", "0.31415")
    Path("offset.txt").write_text("0.27182")
    prepare()
    stored = "".join(file.read_text() for file in Path().glob("results/tiny/data/*/*.json*"))
    assert "offset.txt" in stored
    for secret in ("0.31415", "0.27182"):
        assert secret not in stored
        assert hashlib.sha256(secret.encode()).hexdigest()[:16] not in stored


def test_what_the_code_itself_writes_outdates_nothing():
    append(
        "scaling.py",
        "import pathlib, tempfile\n"
        "if not (file := pathlib.Path('fetched.txt')).exists(): file.write_text('2')\n"
        "file.read_text()\n"
        "print('read', file=open('log.txt', 'a'))\n"
        "with tempfile.TemporaryDirectory() as folder: pathlib.Path(folder, 'x').touch()\n",
    )
    prepare()
    append("log.txt", "more")
    assert not is_due()
    Path("fetched.txt").write_text("3")
    assert is_due()


def test_code_that_walks_the_working_directory_is_not_outdated_by_the_results():
    append("scaling.py", "import pathlib\n[e.is_file() for e in pathlib.Path().rglob('*.yaml')]\n")
    prepare()
    Path("results/tiny/runs").mkdir()
    assert not is_due()
    shutil.rmtree("scans")
    Path("dvc.lock").write_text("")
    configure(seeds=(0, 1))
    assert not is_due()


@pytest.mark.parametrize("root", ["'../scans'", "Path(__file__).parents[1] / 'scans'"])
def test_data_beside_the_study_is_followed_when_both_have_moved(folder, monkeypatch, root):
    Path("data.py").write_text(DATA.replace('root="scans"', f"root={root}"))
    (old := folder.with_name("old")).mkdir()
    (folder / "scans").rename(old / "scans")
    monkeypatch.chdir(folder.rename(old / "study"))
    prepare()
    monkeypatch.chdir(old.rename(old.with_name("new")) / "study")
    np.save("../scans/test/1-04.npy", np.zeros(5, np.float32))
    assert is_due()


NATIVE = {
    "torch": """
import numpy as np, torch
class Files(torch.utils.data.Dataset):
    def __len__(self): return 6
    def __getitem__(self, i): return np.load(f"scans/test/{i % 3}-{i:02}.npy"), i % 3
def examples():
    import torchvision
    return {s: torch.utils.data.DataLoader(Files(), 2, num_workers=2) for s in ("train", "test")}
""",
    "tensorflow": """
import tensorflow as tf
def read(path):
    return tf.io.decode_raw(tf.strings.substr(tf.io.read_file(path), 128, 20), tf.float32), 1
def examples():
    files = tf.data.Dataset.list_files("scans/test/*.npy", shuffle=False)
    other = tf.data.Dataset.from_tensors((tf.zeros(5), 0))
    return {s: files.map(read).concatenate(other) for s in ("train", "test")}
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", NATIVE)
def test_reads_by_a_loaders_workers_and_by_compiled_code_are_seen(framework):
    Path("data.py").write_text(NATIVE[framework])
    prepare()
    Path("notes.txt").write_text("")
    assert not is_due()
    np.save("scans/test/1-04.npy", np.zeros(5, np.float32))
    assert is_due()


@pytest.mark.slow
def test_a_hugging_face_dataset_follows_its_table_through_the_librarys_cache(tmp_path, monkeypatch):
    for name, value in {"HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    Path("data.py").write_text(
        "from datasets import load_dataset\n"
        "examples = lambda: load_dataset('csv', data_files={'train': 'a.csv', 'test': 'b.csv'})\n"
    )
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("input,label\n" + "0.5,0\n0.25,1\n" * 50)
    prepare()
    append("data.py", "# Now the library reads its cache, and not the table.")
    prepare()
    Path("a.csv").write_text(Path("a.csv").read_text().replace("0.5", "0.7"))
    assert is_due()
    prepare()
    (stored,) = Path().glob("results/tiny/data/*/train-field0.npy")
    assert np.load(stored).max() == np.float32(0.7)
    for name in ("a.csv", "b.csv"):
        Path(name).unlink()
    shutil.rmtree(tmp_path / "hub")
    assert not is_due()


def test_a_users_interpreter_prepares_it_and_a_collaborator_may_lack_that():
    Path("own-python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    Path("own-python").chmod(0o755)
    append("scaling.py", "import pytest\n")
    with pytest.raises(CrosstrainError, match=r"(?s)datasets\.toy.*pytest.*`packages`"):
        prepare()
    configure(python="own-python")
    prepare()
    Path("own-python").unlink()
    interpreter._survey.cache_clear()
    assert not is_due()


@pytest.mark.slow
def test_runs_follow_the_prepared_bytes(folder):
    def study(*options):
        return crosstrain("run", "study.yaml", *options, cwd=folder).stdout

    assert "1 of 1 runs to train" in study("--dry-run")
    assert trained(study()) == {"base/paddle/seed0"}
    assert "Nothing to be done" in study()
    model = Path("results/tiny/runs/base/paddle/seed0/model.safetensors")
    first = model.read_bytes()

    append("data.py", "# more")
    configure(args={"shift": 0})
    assert not trained(study())

    Path("scaling.py").write_text("def scale(x):\n    return x * 3\n")
    assert trained(study()) == {"base/paddle/seed0"}
    assert model.read_bytes() != first

    # Back to a folder that the first code prepared, which must not be taken as it is.
    configure()
    second = model.read_bytes()
    assert not trained(study())
    assert model.read_bytes() == second

    shutil.rmtree("scans")
    assert "Nothing to be done" in study()
    configure(seeds=(0, 1))
    assert trained(study()) == {"base/paddle/seed1"}
