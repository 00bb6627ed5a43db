import json
import math
from xml.etree import ElementTree

import pytest
from harness.browsing import (
    assert_same_numbers_as_runs_csv,
    chromium,
    opened,
    table_on,
)
from harness.synthetic import Study, benchmarked, everything, four_frameworks, two_presets

from crosstrain.report.aggregate import write_report
from crosstrain.report.compare import compare


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def reported(study):
    write_report(study.save())
    return study.results


def test_predicted_masks_stand_beside_the_true_ones(browser, tmp_path):
    how = {"metric": "miou", "labelled_for": "segmentation", "classes": ("<b>sky", "sea")}
    results = reported(Study(tmp_path).add(accuracies=0.6, ignore=255, **how))
    with opened(browser, results.report, width=380) as page:
        assert "reaches 0.600 mean IoU" in page.inner_text(".lead")
        assert page.locator(".masks li").last.inner_text().split() == [
            "Image",
            "2999",
            "True",
            "Predicted",
        ]
        widths = page.locator(".masks img").evaluate_all("(all) => all.map((x) => x.naturalWidth)")
        assert widths == [8] * 6
        assert page.locator(".legend li").all_inner_texts() == ["<b>sky", "sea", "left out"]
        row = {"class": "<b>sky", "pixels": "40", "IoU": "0.6000", "Dice": "0.7500"}
        assert table_on(page, "classes")[0] == row


def test_the_page_opens_offline_with_no_error_and_the_numbers_of_runs_csv(browser, tmp_path):
    results = reported(two_presets(tmp_path))
    with opened(browser, results.report) as page:
        assert_same_numbers_as_runs_csv(page, results.runs_table)
        assert "tensorflow trains 2.00× as fast as paddle" in page.inner_text(".lead")
        verdict = json.loads(results.summary.read_bytes())["verdict"]
        assert page.locator("#verdict p, .findings li").all_inner_texts() == verdict
        assert page.locator(".pictures img").first.evaluate("(image) => image.naturalWidth") == 8
        assert page.inner_text("header p").startswith("2026-03-14")
        assert "pools before the bias" in page.inner_text("#setup")
        tuned = table_on(page, "experiments")[0]
        shown = [tuned[key] for key in ("optimizer.name", "optimizer.lr", "batch_size", "epochs")]
        assert shown == ["adam", "0.01", "50", "3"]
        assert "crosstrain run study.yaml" in page.inner_text("#reproduce")
        assert "batch_size: 50" in page.inner_text("pre.study")

        bars = page.locator('[data-chart="throughput"] .mark-rect path')
        widths = [bar.bounding_box()["width"] for bar in bars.all()]
        assert [width / widths[1] for width in widths] == pytest.approx([2, 1, 8, 4], rel=0.01)


def test_held_out_scores_are_the_bold_lines_and_none_hides_another(browser, tmp_path):
    study = Study(tmp_path).add(marks={0: ["disturbed"]}).add("base", "paddle")
    with opened(browser, reported(study).report) as page:
        chart = page.locator('[data-chart="accuracy-by-steps"]')
        lines = chart.locator(".mark-line path").all()
        *training, under, over = (float(line.get_attribute("stroke-width")) for line in lines)
        assert max(training) < over < under
        assert "disturbed" not in chart.text_content()


def test_the_figures_are_in_a_print(browser, tmp_path):
    with opened(browser, reported(four_frameworks(tmp_path)).report) as page:
        page.emulate_media(media="print")
        figures = page.locator("figure > svg:visible")
        assert figures.count() >= 7
        assert min(each.bounding_box()["height"] for each in figures.all()) > 50
        ranking = page.locator('#verdict [data-key="speed_ratio"] i')
        widths = [each.bounding_box()["width"] for each in ranking.all()]
        assert [each / widths[-1] for each in widths] == pytest.approx(
            [3.37, 3.33, 1.67, 1], rel=0.03
        )
        assert page.pdf().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("study", "table", "first"),
    [
        (four_frameworks, "ranking", "Speed"),
        (everything, "settings", "Sweep: grid"),
        (lambda folder: benchmarked(folder, "Laptop"), "benchmark", "Health"),
        (lambda folder: Study(folder).add(), "seeds", "Mistakes"),
    ],
)
def test_each_reader_gets_their_answer_on_a_phones_first_screen(
    browser, tmp_path, study, table, first
):
    with opened(browser, reported(study(tmp_path)).report, width=375) as page:
        assert page.locator("table").first.get_attribute("data-table") == table
        assert page.locator("tbody tr").first.bounding_box()["y"] < 500
        assert page.locator("h2").first.inner_text() == first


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
        notes = page.locator('details:has([data-table="results"]) .footnotes').text_content()
        assert notes.count("not the whole network") == 1
        sweep = page.locator('[data-chart="sweep-1-1"]')
        assert sweep.locator(".role-mark.mark-rule line").count() == 2 * 27
        best = json.loads(results.summary.read_bytes())["sweeps"][0]["ranking"][0]
        assert best in page.text_content('[data-chart="accuracy-by-steps"]')


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({}, "reaches 90.0% accuracy on 3,000 test examples, and most often takes “cat” for “dog”"),
        ({"epochs": 0, "pictures": False, "test_loss": math.nan}, "90.0% accuracy"),
        ({"epochs": 1, "steps_per_epoch": 1}, "90.0% accuracy"),
        ({"diverged": [0]}, "Every run diverged"),
        ({"classes": [f"class {number}" for number in range(1000)]}, "90.0%"),
        (None, "No run has finished"),
    ],
)
def test_a_study_with_little_to_show_still_has_a_page(browser, tmp_path, run, words):
    study = Study(tmp_path)
    with opened(browser, reported(study if run is None else study.add(**run)).report) as page:
        assert words in page.inner_text(".lead")


def test_names_stay_text_in_the_page_and_the_figures(browser, tmp_path):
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
        assert page.locator('img[src="x"]').count() == 0
    for path in results.folder.glob("figures/*.svg"):
        assert not ElementTree.parse(path).findall(".//{*}script")
    assert "猫 🐈" in (results.folder / "figures" / "confusion-1.svg").read_text(encoding="utf-8")


def test_a_comparison_leads_with_a_ranking(browser, tmp_path):
    folders = [two_presets(tmp_path / name).save().folder for name in ("a", "b", "c")]
    compare(folders, tmp_path / "page.html", None)
    with opened(browser, tmp_path / "page.html", width=375) as page:
        assert page.inner_text(".lead").startswith("All 3 results train equally fast")
        assert [row["name"] for row in table_on(page, "ranking")] == ["a", "b", "c"]
        assert len(table_on(page, "results")) == 12
        assert len(table_on(page, "comparisons")) == 8
