import pytest
from harness.synthetic import Study

from crosstrain.cli import main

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


def test_it_names_each_side_by_its_folder_and_says_when_hardware_is_crossed(tmp_path, compare):
    status, text = compare("new", speeds=scaled(3), hardware="Big GPU")
    assert status == 0
    assert "on Big GPU (new) and Test CPU (old), new trains 3.00× as fast as old" in text
    assert "crosses hardware (Big GPU against Test CPU)" in text
    assert "new trains 3.00× as fast as old" in (tmp_path / "comparison.html").read_text()


def test_it_says_how_the_jobs_differ(compare):
    status, text = compare("new", job="other", options={"batch_size": 100})
    assert status == 0
    assert "The jobs differ: base in new and in old (batch_size 50 became 100)" in text


def test_another_name_for_a_framework_is_matched_by_its_job(compare):
    _, text = compare("new", framework="tf-next", speeds=scaled(2))
    assert "In tf-next against tensorflow" in text
    assert "new trains 2.00× as fast as old" in text


def test_a_folder_can_be_compared_with_itself(compare):
    status, text = compare("old/results/demo/study.json", "--fail-on-regression", "0")
    assert status == 0
    assert "no clear difference in speed" in text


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
