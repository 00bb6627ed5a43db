import json
import math
import re
import sys
from xml.etree import ElementTree

import pytest
from harness.support import REPOSITORY, read_rows, run
from harness.synthetic import Study, everything, two_presets
from markdown_it import MarkdownIt

from crosstrain.cli import main
from crosstrain.errors import CrosstrainError
from crosstrain.report.aggregate import write_report
from crosstrain.report.measures import TIME_PARTS
from crosstrain.report.render.table import Figure, Table, as_csv, as_markdown
from crosstrain.report.runs import read_source
from crosstrain.report.sheets import runs_csv
from crosstrain.results import records, timing
from crosstrain.results.migrations import study_text
from crosstrain.statistics import Estimate
from crosstrain.study.loading import load_study


def rows_of(study):
    results = study.save()
    results.runs_table.write_text(runs_csv(read_source(results)), encoding="utf-8")
    return read_rows(results.runs_table)


def test_speed_counts_every_step_but_warm_up_wherever_that_falls(tmp_path):
    study = Study(tmp_path).add()
    steps = [(10, 9.0, 1), (10, 0.1, 0), (10, 0.2, 0), (10, 7.0, 1), (4, 0.9, 0)]
    lines = [f"1,0.5,{samples},{seconds},{warmup}" for samples, seconds, warmup in steps]
    study.results.run("base", "tensorflow", 0).steps.write_text(
        "\n".join(["loss,accuracy,samples,seconds,warmup", *lines])
    )
    (row,) = rows_of(study)
    expected = {
        "samples_per_s": 24 / 1.2,
        "train_s": 17.2,
        "step_median_ms": 200,
        "step_p95_ms": 830,
        "gflop_per_s": 20 * 2e6 / 1e9,
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected)


def test_runs_csv_opens_with_the_promised_columns_and_leaves_the_unmeasured_empty(tmp_path):
    (row,) = rows_of(Study(tmp_path).add(test_loss=math.inf))
    assert ",".join(row).startswith(
        "experiment,framework,seed,status,hardware,preset,accuracy,top5,balanced_accuracy,"
        "test_loss,val_accuracy,val_loss,samples_per_s,train_s,peak_memory_mb,parameters,"
        "trainable_parameters,"
    )
    assert {row[name] for name in ("val_accuracy", "energy_j", "test_loss", "diverged_at")} == {""}


def test_time_to_target_is_that_of_the_first_epoch_to_reach_it(tmp_path):
    study = Study(tmp_path).add("near", options={"target_accuracy": 0.85})
    near, far = rows_of(study.add("far", options={"target_accuracy": 0.99}))
    # The second epoch: a warm-up step of 2 s, then 39 steps of 50 samples at 1,000 a second.
    assert (float(near["time_to_target_s"]), far["time_to_target_s"]) == (pytest.approx(3.95), "")
    assert study.summary()["experiments"]["far"]["tensorflow"]["notes"] == [
        "1 of 1 never reached 99%"
    ]


def test_every_setting_that_differs_is_a_column_that_every_run_fills(tmp_path):
    study = Study(tmp_path).add("plain", options={"label_smoothing": 0.1, "input": {"mean": 2}})
    swept = {"batch_size": 64, "input.mean": -0.5, "model.conv1.filters": 7, "input.std": [3, 5]}
    plain, grid = rows_of(study.add("grid,x", swept=swept))
    assert [grid[key] for key in swept] == ["64", "-0.5", "7", "[3,5]"]
    assert [plain[key] for key in swept] == ["50", "2.0", "2", ""]
    assert (plain["label_smoothing"], grid["label_smoothing"]) == ("0.1", "0.0")
    assert [plain[key] for key in ("model", "dataset", "optimizer.lr")] == ["net", "pets", "0.01"]
    assert "shuffle" not in plain


@pytest.mark.parametrize("name", ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", " =A1", "\t1", "\r=1"])
def test_a_spreadsheet_runs_no_name_as_a_formula(tmp_path, name):
    (row,) = rows_of(Study(tmp_path).add(hardware=name, forged={"swept": {"model": name}}))
    assert row["hardware"] == row["model"] == f"'{name}"


@pytest.mark.parametrize(
    "name", ["a|b", "*a* _b_ __c__", "<b>&amp;", "[x](y) ![z](w)", "`a`\\", "~~a~~", "snake_case"]
)
def test_a_name_stays_text_in_markdown(name):
    source = as_markdown(Table.of("t", {"a": "A", "b": "B"}, [{"a": name, "b": 1}]))
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source)
    cells = ElementTree.fromstring(html).findall(".//td")
    assert [(cell.text, len(cell)) for cell in cells] == [(name, 0), ("1", 0)]


def test_a_tables_csv_has_plain_numbers_and_a_column_for_each_end():
    rows = [{"x": Figure(Estimate(1234.5, 3, (1000.0, 1469.0)), str)}, {"x": None, "y": "=a"}]
    table = Table.of("t", {"x": "X", "empty": "E", "y": "Y"}, rows)
    assert as_csv(table) == "x,x_low,x_high,y\n1234.5,1000,1469,\n,,,'=a\n"


def test_it_returns_what_it_wrote_repeats_its_bytes_and_leaves_nothing_stale(tmp_path):
    results = everything(tmp_path / "first").save()
    before = set(results.folder.rglob("*.*"))
    written = write_report(results)
    assert set(written) == {path for path in results.folder.rglob("*.*") if path.is_file()} - before
    for path in written:
        if path.suffix == ".svg":
            assert ElementTree.parse(path).findall(".//{*}path")
            assert "role-title" not in path.read_text()
            assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    json.loads(results.summary.read_text(), parse_constant=pytest.fail)

    moved = everything(tmp_path / "second").save()
    script = "from crosstrain.report.aggregate import *; write_report(Results(Path()))"
    run([sys.executable, "-c", script], cwd=moved.folder)
    for path in written:
        twin = moved.folder / path.relative_to(results.folder)
        assert path.suffix == ".pdf" or path.read_bytes() == twin.read_bytes(), path
    before = {path: path.read_bytes() for path in written}
    assert {path: path.read_bytes() for path in write_report(results)} == before

    own = results.folder / "figures" / "throughput.png"
    own.touch()
    kept = write_report(Study(results.folder).add(epochs=0).save())
    assert {*results.folder.glob("tables/*"), *results.folder.glob("figures/*")} - {*kept} == {own}
    assert [row["experiment"] for row in read_rows(results.runs_table)] == ["base"]


def test_curves_csv_has_a_row_for_each_run_and_epoch(tmp_path):
    results = two_presets(tmp_path).save()
    write_report(results)
    rows = read_rows(results.curves)
    assert len(rows) == 12 * 3
    last = [rows[2][key] for key in ("run", "seed", "epoch", "step", "val_accuracy")]
    assert last == ["tuned/tensorflow/seed0", "0", "3", "60", "0.901"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("steps.csv", "loss,accuracy,samples,seconds,warmup\n1,1"),
        ("epochs.csv", ""),
        ("run.json", "{"),
        ("mistakes.npy", "not an array"),
        ("predictions.npy", "not an array"),
        ("evaluation.json", None),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_written(tmp_path, name, content):
    results = Study(tmp_path).add().add("base", "paddle").save()
    path = results.run("base", "tensorflow", 0).folder / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CrosstrainError, match=re.escape(str(path))):
        write_report(results)
    assert not results.runs_table.exists()


def test_the_manual_describes_every_column_and_key(tmp_path):
    manual = (REPOSITORY / "docs" / "results.md").read_text(encoding="utf-8")
    kinds = [
        kind
        for module in (records, timing)
        for kind in vars(module).values()
        if isinstance(kind, type)
    ]
    names = {
        field.alias or name
        for kind in kinds
        if issubclass(kind, records.Record)
        for name, field in kind.model_fields.items()
    }
    names = {f"wall_{name}" if name in TIME_PARTS else name for name in names}
    names |= {*rows_of(Study(tmp_path).add())[0]}
    assert {name for name in names if f"`{name}`" not in manual} == set()


@pytest.mark.parametrize(
    ("numerics", "xla", "speed"), [(1, True, 14 / 0.5), (1, False, 18 / 9), (2, True, 18 / 9)]
)
def test_numerics_1_with_xla_leaves_out_the_first_step_of_each_size(tmp_path, numerics, xla, speed):
    study = Study(tmp_path).add(numerics=numerics, options={"execution": {"xla": xla}})
    steps = ["10,9,1", "10,0.3,0", "4,8.5,0", "4,0.2,0"]
    lines = ["loss,accuracy,samples,seconds,warmup", *(f"1,0.5,{step}" for step in steps)]
    study.results.run("base", "tensorflow", 0).steps.write_text("\n".join(lines))
    assert float(rows_of(study)[0]["samples_per_s"]) == pytest.approx(speed)


def test_the_report_command_remakes_all_from_the_results_alone(tmp_path, capsys):
    results = two_presets(tmp_path / "results" / "demo").time().save()
    assert main(["report", str(tmp_path), "--name", "paddle=Paddle 3 & co"]) == 0
    assert "as fast as Paddle 3 & co" in capsys.readouterr().out
    assert r"Paddle 3 \& co" in (results.folder / "tables" / "ranking.tex").read_text()
    assert "Paddle 3 &amp; co" in (results.folder / "figures" / "throughput.svg").read_text()
    assert "paddle" in json.loads(results.summary.read_text())["experiments"]["stock"]
    assert len(read_rows(results.timing_table)) == 4 * 6

    for given, words in (("padle=P", 'did you mean "paddle"'), ("paddle", "expected OLD=NEW")):
        assert main(["report", str(tmp_path), "--name", given]) == 1
        assert words in capsys.readouterr().err


def test_results_that_kept_no_study_file_give_one_that_loads_as_the_same_experiments(tmp_path):
    study = Study(tmp_path).add("plain", options={"augment": {"flip": True}})
    source = read_source(study.add("grid,x", swept={"model.conv1.filters": 7}).save())
    (tmp_path / "study.yaml").write_text(
        study_text(source.index, [each.record for each in source.runs])
    )
    for ours, each in zip(load_study(tmp_path / "study.yaml").configs, source.runs, strict=True):
        theirs = each.record.config
        assert (ours.name, ours.model, ours.dataset) == (theirs.name, theirs.model, theirs.dataset)
        assert ours.experiment.augment == theirs.experiment.augment
