"""`packages`, against an index that is a folder of wheels."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from crosstrain.environments.packages import Packages
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.files import sha256_of
from crosstrain.pipeline.own_data import called_job
from crosstrain.results.layout import Results
from crosstrain.study.datasets import Dataset

RESULTS = Results.of("study")


def publish(name, version, *needs):
    file = Path("index", name, f"{name}-{version}-py3-none-any.whl")
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(file, "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "\n".join(lines + [f"Requires-Dist: {e}" for e in needs])
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    links = (
        f'<a href="{e.name}#sha256={sha256_of(e)}">{e.name}</a>' for e in file.parent.glob("*.whl")
    )
    (file.parent / "index.html").write_text("\n".join(links))
    return sha256_of(file)


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    monkeypatch.setenv("UV_NO_CACHE", "1")
    Path("base.txt").write_text(f"core==1.0 --hash=sha256:{publish('core', '1.0')}\n")
    publish("core", "2.0")
    return Environment("paddle", Path("base.txt"))


def lock_with(base, *wanted):
    lock = (packages := Packages(RESULTS)).lock_with(base, wanted)
    packages.save()
    return lock.read_text()


def test_packages_are_resolved_once_and_their_pins_travel_with_the_results(base, tmp_path):
    digests = publish("extra", "1.0", "core", "helper"), publish("helper", "1.0")
    Packages(RESULTS).lock_with(base, ["extra"])
    assert not RESULTS.folder.exists(), "planning alone writes no result"
    first = lock_with(base, "extra")
    (pins,) = (file.read_text() for file in RESULTS.folder.glob("data/packages/*"))
    assert all(each in pins for each in ("extra==1.0", "helper==1.0", *digests))
    assert "core" not in pins
    assert str(tmp_path) not in pins
    assert "core==1.0" in first

    publish("extra", "2.0", "core", "helper")
    shutil.rmtree(".crosstrain")
    Path("index").rename("away")
    assert lock_with(base, "extra") == first
    Path("away").rename("index")

    base.lock.write_text(
        base.lock.read_text() + f"more==1.0 --hash=sha256:{publish('more', '1.0')}"
    )
    upgraded = lock_with(Environment(base.name, base.lock), "extra")
    assert "extra==1.0" in upgraded
    assert "more==1.0" in upgraded
    assert "extra==2.0" in lock_with(base, "extra>=1")


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("extar", "extar was not found"),
        ("needy", "core==1.0"),
        ("--index-url=elsewhere", "is not a package's name"),
        ("extra\n--no-binary :all:", "is not a package's name"),
        ("extra=1.0", "is not a package's name"),
        ("requirements.txt", "is not a package's name"),
        ("./wheels/extra", "is not a package's name"),
    ],
)
def test_what_cannot_be_added_is_named_with_its_place(base, wanted, said):
    publish("needy", "1.0", "core>=2")
    Path("data.py").write_text("")
    dataset = Dataset(call="data.py:examples", lock=base.lock, packages=(wanted,))
    with pytest.raises(CrosstrainError, match=r"^datasets\.scans\.packages: ") as caught:
        called_job(dataset, "datasets.scans", Path("data"), Packages(RESULTS))
    assert said in " ".join(str(caught.value).split())


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import numpy", "job"),
        ("from torchvision import datasets", "torch-import"),
        ("import jax.numpy", "jax-import"),
        ("import helper", "paddle"),
        ("def load():\n    import keras\ndef examples():\n    load()", "tensorflow"),
        ("import tensorflow_datasets", "tfds"),
        ("import datasets.own", "job"),
    ],
)
def test_a_dataset_gets_the_framework_that_it_imports(base, code, name):
    Path("datasets").mkdir()
    for file, text in {"data": code, "helper": "import paddle", "datasets/own": ""}.items():
        Path(f"{file}.py").write_text(text)
    job = called_job(Dataset(call="data.py:examples"), "", Path("data"), Packages(RESULTS))
    assert job.environment == Environment.bundled(name)


@pytest.mark.slow
def test_a_bundled_pin_gives_way_to_a_package_but_the_frameworks_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lock = Packages(RESULTS).lock_with(Environment.bundled("job"), ["tqdm==4.66.1"])
    (environment := Environment("job", lock)).build()
    asked = [environment.python, "-c", "import numpy, tqdm; print(tqdm.__version__)"]
    assert subprocess.check_output(asked, text=True) == "4.66.1\n"
    with pytest.raises(CrosstrainError, match="give a `lock`"):
        lock_with(Environment.bundled("paddle"), "paddlepaddle<3")
