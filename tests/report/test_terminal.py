import json
import os
import sys

import pytest
from harness.support import run
from harness.synthetic import Study, everything, two_presets

from crosstrain.errors import CrosstrainError
from crosstrain.report.terminal import print_summary


def summarised(study):
    study.results.summary.write_text(json.dumps(study.summary()))
    return study.results


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def lines(study):
        print_summary(summarised(study))
        return capsys.readouterr().out.strip().splitlines()

    return lines


def test_it_follows_the_pages_order(tmp_path, printed):
    headline, conditions, _, titles, first, second, _, tuned, parity, *_, last = printed(
        two_presets(tmp_path).time(noise=0)
    )
    assert (
        headline
        == "Under stock, tensorflow trains 2.00× as fast as paddle; both reach 90.3% accuracy."
    )
    assert "stock preset · Test CPU" in conditions
    assert titles.split()[:3] == ["Rank", "Framework", "Speed,"]
    assert first.split()[:3] == ["1", "tensorflow", "2.00"]
    assert second.split()[:5] == ["2", "paddle", "1.00", "1.00", "90.30"]
    assert tuned.startswith("Under tuned")
    assert parity.startswith("Parity holds")
    assert last == f"Report: {tmp_path / 'report.html'}"


def test_a_long_sweep_fits_80_columns_and_keeps_its_best_settings(tmp_path, printed):
    lines = printed(
        everything(tmp_path, rates=(1e-5, 1e-4, 1e-3, 0.1, 0.01), batches=(32, 64, 128))
    )
    table = lines[3 : lines.index("", 3)]
    assert max(map(len, table)) <= 80
    assert [line.split()[2] for line in table[1:3]] == ["0.01"] * 2
    assert table[-1] == "7 more settings rank below these"


def test_markup_and_escape_codes_in_names_stay_text(tmp_path, printed):
    text = "\n".join(
        printed(Study(tmp_path).add(forged={"name": "[bold]a[/x] :smile:"}, hardware="\x1b[2Jbox"))
    )
    assert "[bold]a[/x] :smile:" in text
    assert "\x1b" not in text


def test_it_needs_no_numeric_library_and_no_unicode(tmp_path):
    summarised(two_presets(tmp_path))
    script = (
        "import pathlib, sys, crosstrain.report.terminal as t\n"
        "t.print_summary(t.Results(pathlib.Path()))\n"
        "assert not {'numpy', 'scipy', 'pydantic', 'vl_convert'} & set(sys.modules)"
    )
    done = run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "2.00x as fast" in done.stdout


@pytest.mark.parametrize("content", [None, "{", "[]", '{"verdict": []}'])
def test_a_missing_or_damaged_summary_is_a_clear_error(tmp_path, content):
    results = Study(tmp_path).results
    if content:
        results.summary.write_text(content)
    with pytest.raises(CrosstrainError, match=r"summary\.json.*run the study"):
        print_summary(results)
