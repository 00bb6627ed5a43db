"""Users' own data through the commands, from a folder and with names that invite trouble."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from data.originals import original, write_folder
from harness.support import crosstrain, read_rows, snakemake, tiny_study, write_npz, write_study
from PIL import Image

from crosstrain.data import sample_sheet

STUDY = "it's $(touch pwned) {x} <i>"
EXPERIMENTS = ("=1+1; touch pwned", '`touch pwned` "é" {seed} *')
CLASSES = ("<script>alert(1)<script>", '=cmd|"[bold]猫"')
PHOTOS = "my $(touch pwned) 'photos' [1]"
ORIGINAL = original((8, 8, 3), train=12, test=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "a study's {folder}"
    root = write_folder(folder / PHOTOS, ORIGINAL, CLASSES)
    (root / "train" / CLASSES[0] / "<img src=x>.png").touch()
    study = tiny_study(epochs=1, dataset="{pets} $HOME")
    base = study["experiments"]["base"]
    study |= {
        "name": STUDY,
        "datasets": {"{pets} $HOME": {"folder": PHOTOS, "skip_broken": True}},
        "experiments": dict(zip(EXPERIMENTS, (base, base | {"batch_size": 8}), strict=True)),
    }
    write_study(folder, study)
    return folder


@pytest.fixture(scope="module")
def inspected(folder):
    output = crosstrain("inspect", "study.yaml", cwd=folder).stdout
    assert not list(folder.glob("results/*/runs"))
    return output


@pytest.mark.xdist_group("names")
def test_inspect_counts_classes_parameters_and_flops(inspected):
    rows = [line.split() for line in inspected.splitlines()]
    assert ["0", CLASSES[0], "12", "4"] in rows
    assert ["1", CLASSES[1], "12", "4"] in rows
    assert "<img src=x>.png: the file is empty" in inspected
    # 4 filters of 3×3×3 at 6×6 places, then 3×3×4 values to 2 classes; a product and a sum each.
    assert ["conv1", "conv", "6×6×4", "112", "7,776"] in rows
    assert ["dense1", "dense", "2", "74", "144"] in rows
    assert ["total", "186", "7,920"] in rows


@pytest.mark.xdist_group("names")
def test_inspect_draws_each_class_in_its_own_row(folder, inspected):
    [file] = [
        line.removeprefix("Samples: ") for line in inspected.splitlines() if "Samples:" in line
    ]
    sheet = np.asarray(Image.open(folder / file))
    cell, gap = sample_sheet.CELL, sample_sheet.GAP
    for row, index in enumerate((0, 12)):
        drawn = sheet[gap + row * (cell + gap) :, sample_sheet.CAPTION :][:cell, :cell]
        np.testing.assert_array_equal(
            drawn[:: cell // 8, :: cell // 8], ORIGINAL["train"][0][index]
        )


@pytest.mark.xdist_group("names")
def test_a_whole_run_keeps_every_name_as_text_and_reuses_the_inspected_data(folder, inspected):
    [manifest] = folder.glob("results/*/data/*/manifest.json")
    prepared_at = manifest.stat().st_mtime_ns

    snakemake(folder)

    assert list(folder.glob("results/*/data/*/manifest.json")) == [manifest]
    assert manifest.stat().st_mtime_ns == prepared_at
    results = manifest.parents[2]
    rows = read_rows(results / "runs.csv")
    # A spreadsheet would run a cell that starts with an equals sign.
    assert {row["experiment"] for row in rows} == {f"'{EXPERIMENTS[0]}", EXPERIMENTS[1]}
    assert {row["status"] for row in rows} == {"ok"}
    page = (results / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)" in page
    assert "broken images skipped: 1" in page
    for markup in ("<script>alert", "<img src=x>", "{x} <i>"):
        assert markup not in page
    assert not list(folder.rglob("pwned"))
    assert list(folder.parent.iterdir()) == [folder]
    visible = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    assert visible == {PHOTOS, "study.yaml", "results"}


def test_broken_images_stop_a_study_with_their_names_and_no_traceback(tmp_path):
    root = write_folder(tmp_path / "photos", ORIGINAL)
    names = [f"photos/test/dog/broken{number:02}.jpg" for number in range(40)]
    for name in names:
        (root.parent / name).touch()
    write_study(tmp_path, tiny_study() | {"datasets": {"toy": {"folder": "photos"}}})
    output = snakemake(tmp_path, succeeds=False).stdout
    assert all(f"study.yaml: datasets.toy: {name}: the file is empty" in output for name in names)
    assert "Traceback" not in output
    assert not list(tmp_path.rglob("steps.csv"))


def test_a_download_serves_every_study_that_shares_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_npz(file := tmp_path / "served/data.npz")
    handler = partial(SimpleHTTPRequestHandler, directory=file.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        study = tiny_study()
        study["datasets"]["toy"] |= {
            "url": f"http://127.0.0.1:{server.server_port}/data.npz",
            "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
        }
        online = crosstrain("inspect", "study.yaml", cwd=write_study(tmp_path / "a", study).parent)
    offline = crosstrain("inspect", "study.yaml", cwd=write_study(tmp_path / "b", study).parent)
    assert "downloading" in online.stdout
    assert "downloading" not in offline.stdout
    assert ["total", "64", "24"] in [line.split() for line in offline.stdout.splitlines()]
