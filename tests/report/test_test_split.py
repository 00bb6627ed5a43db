"""The test split picks no winner, in words, in summary.json or in bold."""

import pytest
from harness.synthetic import Study

from crosstrain.report.analysis import analyse
from crosstrain.report.render.table import Figure
from crosstrain.report.render.tables import overview, paper_tables
from crosstrain.report.runs import read_source

SCORES = (0.7, 0.9, 0.8)


def settings(folder, is_swept, validations):
    study = Study(folder)
    for rate, (score, validation) in enumerate(zip(SCORES, validations, strict=False), 1):
        name = f"grid,optimizer.lr={rate}" if is_swept else f"rate{rate}"
        swept = {"optimizer.lr": rate} if is_swept else None
        scores = [score, score + 0.001 * rate, score - 0.001 * rate]
        study.add(name, "paddle", [1000] * 3, scores, swept=swept, validation=validation)
    return study


def bold_columns(study):
    analysis = analyse([read_source(study.save())])
    rows = (row for table in (overview(analysis), *paper_tables(analysis)) for row in table.rows)
    return {key for row in rows for key, c in row.items() if isinstance(c, Figure) and c.is_best}


@pytest.mark.parametrize("is_swept", [True, False])
@pytest.mark.parametrize("validations", [(None, None, None), (0.0, None, 0.0)])
def test_without_validation_the_settings_keep_the_studys_order(tmp_path, is_swept, validations):
    study = settings(tmp_path, is_swept, validations)
    summary = study.summary()
    assert summary["verdict"][0].startswith("No winner is named among 3")
    assert summary["verdict"][0].endswith("test accuracy is 70.0–90.0%.")
    titles, *rows = summary["overview"]
    assert "Rank" not in titles and [row[0][-1] for row in rows] == ["1", "2", "3"]
    assert "best" not in str([summary["verdict"], summary["overview"]])
    unranked = [(each["ranking"], each["ranked_by"], each["clear"]) for each in summary["sweeps"]]
    assert unranked == [([], None, False)] * is_swept
    assert bold_columns(study).isdisjoint({"accuracy", "balanced_accuracy"})


@pytest.mark.parametrize("is_swept", [True, False])
def test_validation_picks_the_winner_and_no_test_score_is_bold(tmp_path, is_swept):
    study = settings(tmp_path, is_swept, (0.25, -0.1, 0.0))
    assert "1 is the best of 3" in study.summary()["verdict"][0]
    assert bold_columns(study) & {"accuracy", "val_accuracy"} == {"val_accuracy"}


def test_two_experiments_are_still_compared_on_the_test_split(tmp_path):
    headline = settings(tmp_path, False, (None, None)).summary()["verdict"][0]
    assert headline == "rate2 reaches 90.0% test accuracy, 20.0 points above rate1."
