import json
import math
from xml.etree import ElementTree

import pytest
from harness.browsing import (
    assert_same_numbers_as_runs_csv,
    chromium,
    opened,
    table_on,
    wait_for_figures,
)
from harness.synthetic import Study, everything, two_presets

from crosstrain.report.aggregate import write_report
from crosstrain.report.compare import compare


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def reported(study):
    write_report(study.save())
    return study.results


def test_the_page_opens_offline_with_no_error_and_the_numbers_of_runs_csv(browser, tmp_path):
    results = reported(two_presets(tmp_path))
    with opened(browser, results.report) as page:
        assert_same_numbers_as_runs_csv(page, results.runs_table)
        assert "tensorflow trains 2.00× as fast as paddle" in page.inner_text(".lead")
        verdict = json.loads(results.summary.read_bytes())["verdict"]
        assert page.locator("#verdict p, #verdict li").all_inner_texts() == verdict
        assert "pools before the bias" in page.inner_text("#tuning")
        assert "crosstrain run study.yaml" in page.inner_text("#reproduce")
        assert page.locator(".pictures img").first.evaluate("(image) => image.naturalWidth") == 8

        bars = page.locator('[data-chart="throughput"] .mark-rect path')
        widths = [bar.bounding_box()["width"] for bar in bars.all()]
        assert [width / widths[-1] for width in widths] == pytest.approx([8, 4, 2, 1], rel=0.01)
        bars.first.hover(position={"x": 5, "y": 2})
        assert "8,040" in page.inner_text("#vg-tooltip-element")

        lines = page.locator('[data-chart="loss-by-seconds"]:visible .mark-line path')
        assert lines.count() == 4
        page.select_option("#curves select", "stock")
        wait_for_figures(page)
        assert lines.count() == 2


def test_200_runs_of_every_kind_fit_a_phone(browser, tmp_path):
    rates = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)
    results = reported(everything(tmp_path, rates, batches=(32, 64, 128, 256)))
    with opened(browser, results.report, width=360) as page:
        assert_same_numbers_as_runs_csv(page, results.runs_table)
        assert len(table_on(page, "diverged")) == 8
        assert table_on(page, "parity")[0]["outcome"] == "FAILED"
        assert len(table_on(page, "scaling")) == 6
        frozen = next(row for row in table_on(page, "results") if row["experiment"] == "frozen")
        assert "†" in frozen["samples_per_s"]
        assert "not the whole network" in frozen["notes"]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({}, "reaches 90.00% test accuracy at 1,000 samples a second, from a single seed"),
        ({"epochs": 0, "pictures": False, "test_loss": math.nan}, "90.00% test accuracy, from"),
        ({"epochs": 1, "steps_per_epoch": 1}, "90.00% test accuracy, from"),
        ({"diverged": [0]}, "every run diverged"),
        ({"classes": [f"class {number}" for number in range(1000)]}, "90.00%"),
        (None, "No run has finished"),
    ],
)
def test_a_study_with_little_to_show_still_has_a_page(browser, tmp_path, run, words):
    study = Study(tmp_path)
    with opened(browser, reported(study if run is None else study.add(**run)).report) as page:
        assert words in page.inner_text(".lead")


def test_names_stay_text_in_the_page_its_tooltips_and_the_figures(browser, tmp_path):
    name = "<img src=x onerror=alert(1)>'\"{{7*7}}&amp;<!--"
    odd = "</script><script>alert(1)</script>\x01\uffff"
    study = Study(tmp_path, name)
    for value in (name, "__proto__"):
        for framework in (name, "constructor"):
            how = {
                "forged": {"name": f"{name},{value}", "declared_as": name, "swept": {name: value}},
                "classes": (odd, "toString", name, "\x00猫 🐈 قطة" * 9, "\n"),
                "hardware": odd,
            }
            study.add("base", framework, [900, 1000], skipped=[odd], **how)
    results = reported(study)
    with opened(browser, results.report, width=360) as page:
        assert page.inner_text("h1") == name
        assert table_on(page, "results")[0]["framework"] == name
        page.locator('[data-chart="throughput"] .mark-rect path').first.hover(force=True)
        assert name in page.inner_text("#vg-tooltip-element")
        assert page.locator('img[src="x"]').count() == 0
    for path in results.folder.glob("figures/*.svg"):
        assert not ElementTree.parse(path).findall(".//{*}script")
    assert "猫 🐈" in (results.folder / "figures" / "confusion-1.svg").read_text(encoding="utf-8")


def test_a_comparison_is_the_same_kind_of_page(browser, tmp_path):
    folders = [two_presets(tmp_path / name).save().folder for name in ("a", "b", "c")]
    compare(folders, tmp_path / "page.html", None)
    with opened(browser, tmp_path / "page.html") as page:
        assert page.inner_text("h1") == "b, c against a"
        assert len(table_on(page, "results")) == 12
        assert len(table_on(page, "comparisons")) == 8
