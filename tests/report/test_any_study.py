"""Seeded random studies, mixing every oddity, must all be reported."""

import html
import json
import random
import re
from functools import partial

import pytest
from harness.synthetic import Study

from crosstrain.report.analysis import analyse
from crosstrain.report.gate import judge
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.figures import plan_figures
from crosstrain.report.render.latex import as_latex
from crosstrain.report.render.page import render_page
from crosstrain.report.render.summary import comparison_json, summary_json
from crosstrain.report.render.table import as_csv, as_markdown
from crosstrain.report.render.tables import paper_tables
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source

MARKS = ("disturbed", "resumed", "profiled")


def random_source(folder, draw, label):
    study = Study(folder)
    key = draw.choice([None, None, "optimizer.lr", "distribute.workers", "execution.threads"])
    for number in range(1, draw.randint(2, 4)):
        cached = ["cached_features"] if draw.random() < 0.2 else []
        how = {
            "swept": {key: number} if key else None,
            "workers": number if key == "distribute.workers" else 1,
            "preset": draw.choice(["tuned", "tuned", "stock"]),
            "epochs": draw.choice([0, 1, 2, 2]),
            "steps_per_epoch": draw.choice([1, 4, 4]),
            "validation": draw.choice([None, 0.0]),
        }
        for framework in draw.sample(["tensorflow", "paddle", "old"], draw.randint(1, 3)):
            for seed in draw.sample(range(4), draw.randint(1, 4)):
                study.add(
                    f"e,{number}",
                    framework,
                    [draw.choice([1000, 1000, 1001, 1e-3, 1e8])],
                    draw.choice([0.0, 0.5, 0.5, 1.0]),
                    seeds=[seed],
                    hardware=draw.choice(["a"] * 7 + ["b"]),
                    marks={seed: [mark for mark in MARKS if draw.random() < 0.1] + cached},
                    diverged=[seed] if draw.random() < 0.15 else [],
                    **how,
                )
        study.check_parity(study.runs[-1].experiment, error=draw.choice([0, 1e-7, float("nan")]))
    if draw.random() < 0.5:
        study.time(
            noise=draw.choice([0, 0.01, 0.5]),
            launches=draw.choice([2, 5]),
            foreign=draw.choice([0, 0.5]),
            stock={(run.experiment, run.framework): 700 for run in study.runs},
        )
    return read_source(study.save(), label)


@pytest.mark.parametrize("seed", range(12))
def test_any_study_has_a_verdict_valid_json_and_a_page(tmp_path, seed):
    draw = random.Random(seed)
    labels = ["old", "new"] if seed % 3 == 0 else [""]
    analysis = analyse([random_source(tmp_path / f"in-{name}", draw, name) for name in labels])
    sentences, warnings = verdict(analysis), cautions(analysis)
    written = summary_json if len(labels) == 1 else partial(comparison_json, gate=None)
    summary = json.loads(written(analysis, sentences, warnings))
    assert len(summary["verdict"][0].split()) <= 25
    assert all(sentence.endswith(".") for sentence in summary["verdict"])
    assert not re.search(r"\b(None|inf|nan)\b", " ".join(summary["verdict"]))
    for table in paper_tables(analysis):
        assert as_latex(table).count("{") >= 2 and as_markdown(table) and as_csv(table)
    page = render_page(analysis, sentences, warnings, plan_figures(analysis))
    assert sentences.headline in html.unescape(re.sub("<.*?>", "", page))
    if len(labels) > 1:
        assert judge(analysis, 5).status in (0, 1, 2)
