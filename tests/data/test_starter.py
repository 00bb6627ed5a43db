"""`crosstrain init`."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from data.originals import noise, original, save, write_folder
from harness.lab import Lab
from harness.support import REPOSITORY, crosstrain, read_rows, write_npz
from harness.texts import running_text, write_table

from crosstrain.cli import main
from crosstrain.data.prepare import prepare
from crosstrain.study.document import parse_yaml
from crosstrain.study.loading import load_study


def photos():
    for number in range(8):
        save(noise(60 + number, 80, 3, seed=number), Path("d", "ab"[number % 2], f"{number}.jpg"))
    return "d"


def zipped_splits():
    write_folder(Path("d"), {f"{split}set": each for split, each in original().items()})
    return Path(shutil.make_archive("d", "zip", ".", "d")).name


def kaggle():
    for number in range(8):
        save(noise(8, 8, 3, seed=number), Path("d", "train", f"i{number}.jpg"))
    Path("d/labels.csv").write_text(
        "id,breed\n" + "".join(f"i{n},{'ab'[n % 2]}\n" for n in range(8))
    )
    return "d"


def masks():
    for number in range(10):
        save(noise(16, 16, 3, seed=number), Path("d", "images", f"{number}.png"))
        save(noise(16, 16, seed=number) // 128 * 255, Path("d", "masks", f"{number}.png"))
    return "d"


def zipped_masks():
    return Path(shutil.make_archive(masks(), "zip", ".", "d")).name


def arrays():
    write_npz(Path("d.npz"))
    return "d.npz"


def numbers():
    np.savez("d.npz", x=noise(20, 3).astype(float), y=np.linspace(0, 1, 20))
    return "d.npz"


def texts():
    for split in ("train", "test"):
        write_table(Path(f"{split}.csv"), 9)
    return "train.csv"


def prose():
    Path("book.txt").write_text(running_text(90), "utf-8")
    return "book.txt"


@pytest.mark.parametrize(
    ("write", "first_layer", "objective", "tested"),
    [
        (photos, "resnet18", "classification", 2),
        (zipped_splits, "conv", "classification", 4),
        (kaggle, "conv", "classification", 2),
        (masks, "conv", "segmentation", 2),
        (zipped_masks, "conv", "segmentation", 2),
        (arrays, "conv", "classification", 24),
        (numbers, "batch_norm", "regression", 4),
        (texts, "huggingface", "classification", 9),
        (prose, "torch", "language_model", 3),
    ],
)
def test_it_writes_a_study_that_reads_the_data(
    tmp_path, monkeypatch, write, first_layer, objective, tested
):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "my study", "--data", write()]) == 0
    with chdir("my study"):
        (config,) = load_study(Path("study.yaml")).configs
        layer = config.model.layers[0].layer
        assert (layer.kind, config.objective) == (first_layer, objective)
        assert all(file.exists() for file in getattr(layer, "files", []))
        offline = config.dataset.model_copy(update={"tokenizer": None})
        manifest = prepare(offline, Path("out"), objective=objective or "classification")
        assert manifest.count("test") == tested and manifest.count("validation")


WORKLOADS = sorted(each.stem for each in (REPOSITORY / "config/studies").glob("*.yaml"))


@pytest.mark.parametrize("workload", [None, *WORKLOADS])
def test_a_copy_of_a_bundled_study_differs_by_a_validation_split(tmp_path, workload):
    assert main(["init", str(tmp_path), *(["--from", workload] if workload else [])]) == 0
    bundled = REPOSITORY / "config" / (f"studies/{workload}.yaml" if workload else "config.yaml")
    copy, expected = (
        parse_yaml(f.read_text().replace("config/studies/", ""), "study")
        for f in (tmp_path / "study.yaml", bundled)
    )
    for dataset in expected["datasets"].values():
        dataset.setdefault("split", {})["validation"] = 0.1
    assert copy["datasets"] == expected["datasets"]


def test_data_with_no_example_to_spare_gets_a_study_that_can_be_prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("d"), original(train=1, test=1))
    assert main(["init", "--data", "d"]) == 0
    (config,) = load_study(Path("study.yaml")).configs
    assert prepare(config.dataset, Path("out")).count("train") == 2


def words(random):
    return " ".join(random.choice(["red", "old", "tall", "tent", "lamp", "kite", "is", "a"], 6))


def home(random):
    return f"{random.integers(300, 4000)},{random.uniform(1, 9):.2f}"


def flags(random, count):
    return ",".join(map(str, random.integers(0, 2, count)))


def tags(random):
    return "|".join(tag for tag in ("x", "y z", "w") if random.random() < 0.6)


HOME = {"features": ("area", "income")}
TABLES = {
    "prices": (
        "area,income,price",
        lambda r, n: f"{home(r)},{r.integers(1e5, 5e5)}",
        ("regression", HOME | {"label": ("price",)}),
    ),
    "an index, an id and classes": (
        ",HomeId,area,income,kind",
        lambda r, n: f"{n},{n + 7},{home(r)},{r.choice(['flat', 'house'])}",
        ("classification", HOME | {"label": ("kind",)}),
    ),
    "a label first, categories and gaps": (
        "Label,area,income,No,split",
        lambda r, n: (
            f"{n % 3},{home(r) if n < 58 else 'NA,'},{r.choice(['a', 'b', ''])},"
            + ("test" if n % 4 else "train")
        ),
        ("classification", HOME | {"categories": ("No",), "label": ("Label",), "split": "split"}),
    ),
    "columns of flags": (
        "area,income,pool,garden,view",
        lambda r, n: f"{home(r)},{flags(r, 3)}",
        ("multi_label", HOME | {"label": ("pool", "garden", "view")}),
    ),
    "texts with flags": (
        "id,comment,rude,long",
        lambda r, n: f"c{n},{words(r)},{flags(r, 2)}",
        ("multi_label", {"text": "comment", "label": ("rude", "long")}),
    ),
    "lists": (
        "area,about,income",
        lambda r, n: home(r).replace(",", f",{tags(r)},"),
        ("multi_label", HOME | {"label": ("about",)}),
    ),
    "images with lists": (
        "image_name,tags",
        lambda r, n: f"i{n % 2},{tags(r)}",
        ("multi_label", {"label": ("tags",)}),
    ),
    "pairs": (
        "first,second,same",
        lambda r, n: f"{words(r)},{words(r)},{n % 2}",
        ("classification", {"text": ("first", "second"), "label": ("same",)}),
    ),
}


def write_rows(path, name, count=60):
    (header, row, _), random = TABLES[name], np.random.default_rng(0)
    path.write_text("\n".join([header, *(row(random, n) for n in range(count))]))


@pytest.mark.parametrize("name", TABLES)
def test_it_finds_a_tables_columns(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("d.csv"), name)
    for number in range(2):
        save(noise(8, 8, 3, seed=number), Path(f"i{number}.png"))
    assert main(["init", "--data", "d.csv"]) == 0
    (config,) = load_study(Path("study.yaml")).configs
    columns = config.dataset.columns.model_dump(exclude_none=True)
    assert (config.objective, columns) == TABLES[name][2]
    assert bool(config.dataset.missing) == ("gaps" in name)
    offline = config.dataset.model_copy(update={"tokenizer": None})
    manifest = prepare(offline, Path("out"), objective=config.objective)
    assert sum(map(manifest.count, manifest.class_counts)) == 60


def test_a_guessed_label_comes_with_the_other_readings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("d.csv"), "columns of flags")
    assert main(["init", "--data", "d.csv"]) == 0
    other = "# It may instead be `label: view` with `objective: classification`."
    assert other in Path("study.yaml").read_text()


@pytest.mark.parametrize(
    ("table", "message"),
    [("5.1,3.5,a\n4.9,3.0,b\n", "add a header"), ("a\n1\n2\n", "run it without --data")],
)
def test_a_table_that_init_cannot_read_gets_a_way_out(tmp_path, capsys, table, message):
    (file := tmp_path / "d.csv").write_text(table)
    assert main(["init", str(tmp_path), "--data", str(file)]) != 0
    assert message in capsys.readouterr().err


def test_the_column_that_a_test_file_lacks_is_the_label(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("train.csv"), "prices")
    Path("test.csv").write_text("area,price\n1,2\n")
    assert main(["init", "new", "--data", "."]) == 0
    with chdir("new"):
        (config,) = load_study(Path("study.yaml")).configs
    assert (config.dataset.csv.name, config.dataset.columns.label) == ("train.csv", ("income",))


@pytest.mark.slow
@pytest.mark.parametrize("table", ["prices", "labels"])
def test_a_tables_first_study_learns(tmp_path, monkeypatch, table):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(150, 3))
    y = 3e5 + 5e4 * x.sum(1, keepdims=True) if table == "prices" else x > 0
    header = "a,b,c," + ("price" if table == "prices" else "pool,garden,view")
    np.savetxt("d.csv", np.hstack([900 + 70 * x, y]), "%g", ",", header=header, comments="")
    assert main(["init", "--data", "d.csv"]) == 0
    (config,), lab = load_study(Path("study.yaml")).configs, Lab(tmp_path, threads=1)
    outcome = lab.train(config, "paddle", evaluate=True)
    lab.run()
    scores = outcome.evaluation.test
    assert scores.rmse < y.std() / 10 if table == "prices" else scores.f1 > 0.9


def test_data_that_could_be_read_in_several_ways_gets_no_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("d"), original(fold0=2, fold1=2))
    assert main(["init", "--data", "d"]) != 0
    assert "class_depth: 2" in capsys.readouterr().err and not Path("study.yaml").exists()


@pytest.mark.slow
def test_a_folder_of_photos_is_a_report_in_two_commands(tmp_path):
    with chdir(tmp_path):
        photos()
    crosstrain("init", "--data", "d", cwd=tmp_path)
    crosstrain("run", "study.yaml", "--set", "seeds=[0]", "--set", "timing=false", cwd=tmp_path)
    assert [row["status"] for row in read_rows(tmp_path / "results/first/runs.csv")] == ["ok"] * 2
