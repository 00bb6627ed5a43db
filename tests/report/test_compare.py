import json
import math
import shutil

import pytest
from harness.support import read_rows
from harness.synthetic import Study, benchmarked
from scipy import stats

from crosstrain.cli import main
from crosstrain.results.timing import read_timing

SPEEDS = [1000, 1020, 990]


def scaled(factor):
    return [factor * speed for speed in (1010, 995, 1005)]


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Compares `old` with a `new` that is made from the given options."""
    monkeypatch.chdir(tmp_path)
    Study(tmp_path / "old" / "results" / "demo").add(speeds=SPEEDS).save()

    def command(*arguments, **new):
        Study(tmp_path / "new" / "results" / "demo").add(**{"speeds": SPEEDS} | new).save()
        status = main(["compare", "old/results/demo", *arguments])
        return status, "".join(capsys.readouterr())

    return command


def test_machines_go_by_their_labels_and_other_hardware_is_no_warning(tmp_path, compare):
    status, text = compare("new", speeds=scaled(3), hardware="Big GPU", threads=8)
    assert status == 0
    assert "Big GPU trains 3.00× as fast as Test CPU" in text
    assert "Warning" not in text
    assert "<img" not in (tmp_path / "comparison.html").read_text()
    rows = read_rows(tmp_path / "comparison.csv")
    assert [(row["rank"], row["name"]) for row in rows] == [("1", "Big GPU"), ("2", "Test CPU")]
    (first, _) = json.loads((tmp_path / "comparison.json").read_text())["ranking"]
    assert (first["name"], first["speed_ratio"]["mean"]) == ("Big GPU", pytest.approx(3, rel=0.01))


def test_a_copy_of_the_same_runs_is_noticed(tmp_path, compare, capsys):
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    assert main(["compare", "old", "copy"]) == 0
    assert "old and copy hold the very same runs" in capsys.readouterr().out
    assert "the very same runs" in (tmp_path / "comparison.html").read_text()


def test_any_number_of_benchmarks_make_one_ranking_with_their_health(tmp_path, capsys):
    machines = {"Laptop": (1, ()), "Rack 7": (4, ()), "Rack 8": (3, ("rerun",)), "Twin": (4, ())}
    folders = [
        str(benchmarked(tmp_path / f"m{n}", name, *how).save().folder)
        for n, (name, how) in enumerate(machines.items())
    ]
    output = tmp_path / "machines.html"
    assert main(["compare", *folders, "-o", str(output), "--fail-on-regression", "5"]) == 1
    text = capsys.readouterr().out
    assert "Rack 8 failed a health check" in text
    assert "Regression: Rack 8 fails its check of rerun" in text
    rows = {row["name"]: row for row in read_rows(output.with_suffix(".csv"))}
    assert {name: row["rank"] for name, row in rows.items()} == {
        "Rack 7": "1",
        "Twin": "1",
        "Rack 8": "3",
        "Laptop": "4",
    }
    assert rows["Rack 8"]["health"] == "FAILED: rerun"
    # The geometric mean of 10,000 and 40,000 samples a second, at 2 MFLOP each.
    assert float(rows["Laptop"]["score_tensorflow"]) == pytest.approx(40, rel=0.02)
    laptop = json.loads(output.with_suffix(".json").read_text())["sources"][0]
    assert laptop["score"]["paddle"]["share"]["mean"] == pytest.approx(0.2, rel=0.02)


@pytest.mark.parametrize(
    ("speed", "foreign", "status", "words"),
    [
        (1000, 0, 0, "No clear regression"),
        (930, 0, 0, "Within the noise"),
        (860, 0, 1, "of its speed"),
        (750, 0, 1, "of its speed"),
        (750, 0.5, 2, "disturbed"),
    ],
)
def test_the_gate_sets_whole_launches_against_each_other(
    tmp_path, capsys, speed, foreign, status, words
):
    """The runs' own speeds are the same on both sides, so only the rounds can tell."""
    old, new = (Study(tmp_path / name).add(speeds=SPEEDS) for name in ("old", "new"))
    old.time().save()
    new.time({("base", "tensorflow"): speed}, launches=9, seed=1, foreign=foreign).save()
    options = ["-o", str(tmp_path / "c.html"), "--fail-on-regression", "5"]
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new"), *options]) == status
    assert words in capsys.readouterr().out

    def logs(study):
        return [
            -math.log(t.seconds)
            for t in read_timing(study.results)[0].contenders[0].turns
            if t.work == "training"
        ]

    welch = stats.ttest_ind(logs(new), logs(old), equal_var=False).confidence_interval(0.975)
    ratio = json.loads((tmp_path / "c.json").read_text())["comparisons"][0]["speed_ratio"]
    assert ratio["interval"] == pytest.approx([math.exp(welch[0]) * 0.9, math.exp(welch[1]) / 0.9])


def compared(tmp_path, old, new, *options):
    folders = [str(each.save().folder) for each in (old, new)]
    status = main(["compare", *folders, "-o", str(tmp_path / "c.html"), *options])
    return status, json.loads((tmp_path / "c.json").read_text())


@pytest.mark.parametrize("has_rounds", [True, False])
@pytest.mark.parametrize("drift", [0.92, 1.06, 1.1])
def test_one_study_on_a_machine_that_drifted_is_not_told_from_itself(tmp_path, drift, has_rounds):
    old, new = Study(tmp_path / "old").add(speeds=SPEEDS), Study(tmp_path / "new")
    new.add(speeds=[drift * speed for speed in SPEEDS])
    if has_rounds:
        old.time(), new.time(seed=1)
    status, found = compared(tmp_path, old, new, "--fail-on-regression", "5")
    ratio = found["comparisons"][0]["speed_ratio"]
    assert status == 0 and ratio["interval"][0] < 1 < ratio["interval"][1]
    assert not ratio["clear"] and "×" not in found["verdict"][0]
    assert "cannot be judged" in " ".join(found["verdict"]) or "within 18%" in found["verdict"][0]


def test_a_fall_that_an_unsteady_machine_could_explain_neither_fails_nor_passes(tmp_path):
    old, new = (Study(tmp_path / name).add(speeds=SPEEDS) for name in ("old", "new"))
    old.time(noise=0.1, launches=40)
    new.time({("base", "tensorflow"): 790}, noise=0.1, launches=40, seed=1)
    status, found = compared(tmp_path, old, new, "--fail-on-regression", "5")
    assert status == 2 and "drift could explain" in found["gate"]["obstacles"][0]


def test_it_says_how_the_jobs_differ(compare):
    status, text = compare("new", job="other", options={"batch_size": 100})
    assert status == 0
    assert "The jobs differ: base in new and in old (batch_size 50 became 100)" in text


def test_another_name_for_a_framework_is_matched_by_its_job(compare):
    _, text = compare("new", framework="tf-next", speeds=scaled(2))
    assert "trains 2.00× as fast as" in text
    assert "Nothing matches" not in text


def test_a_folder_can_be_compared_with_itself(compare):
    status, text = compare("old/results/demo/study.json", "--fail-on-regression", "0")
    assert status == 0
    assert "train equally fast" in text


@pytest.mark.parametrize(
    ("new", "status", "words"),
    [
        (
            {"speeds": scaled(0.7)},
            1,
            "Regression: new · base · tensorflow lost 30.00% of its speed",
        ),
        ({"speeds": scaled(0.7), "seeds": [7, 8, 9]}, 1, "of its speed"),
        ({"accuracies": [0.72, 0.73, 0.71]}, 1, "lost 20.00% of its accuracy"),
        ({"diverged": [1]}, 1, "now diverges (seed 1)"),
        ({"speeds": scaled(0.93)}, 0, "No clear regression of more than 10%"),
        ({"speeds": scaled(2)}, 0, "No clear regression"),
        ({"speeds": [500, 1200, 850]}, 0, "Within the noise"),
        ({"speeds": [1000, 10, 1000], "marks": {1: ["disturbed"]}}, 0, "No clear regression"),
        (
            {"marks": {0: ["disturbed"], 1: ["disturbed"]}},
            2,
            "too few runs that were not disturbed",
        ),
        ({"speeds": [500]}, 2, "needs at least two seeds"),
        ({"job": "other"}, 2, "not the same job"),
        ({"experiment": "unrelated"}, 2, "no experiment in common"),
    ],
)
def test_the_gate_fails_on_a_clear_loss_and_when_it_cannot_judge(compare, new, status, words):
    got, text = compare("new", "--fail-on-regression", "10", **new)
    assert (got, words in text) == (status, True), text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "absent: no such folder"),
        (["."], "holds no study.json"),
        (["new", "-o", "new/results/demo/runs.csv"], "expected the name of an .html file"),
        (["new", "-o", "new/results/demo/report.html"], "a study's own report"),
        (["new", "-o", "new/results/demo/runs.html"], "a study's own report"),
    ],
)
def test_a_bad_argument_is_a_clear_error(compare, arguments, words):
    status, text = compare(*arguments)
    assert (status, words in text) == (1, True), text


@pytest.mark.parametrize("limit", ["-5", "nan", "100", "ten"])
def test_a_limit_that_could_never_be_met_or_missed_is_refused(compare, capsys, limit):
    with pytest.raises(SystemExit):
        compare("new", f"--fail-on-regression={limit}")
    assert "expected a number from 0" in capsys.readouterr().err
