"""Open a report in real Chromium, and hold it to what every report must do."""

import os
import re
import statistics
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from harness.support import REPOSITORY, read_rows


@contextmanager
def chromium():
    find = [REPOSITORY / "scripts" / "browser", "--find"]
    path = subprocess.run(find, capture_output=True, text=True, check=True).stdout.strip()
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs Chromium: run scripts/browser"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, path, width=1200):
    """Fails on any console message, dialog or request, and on a page wider than the screen."""
    faults = []
    context = browser.new_context(viewport={"width": width, "height": 900}, offline=True)
    page = context.new_page()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
    page.goto(path.as_uri())
    assert page.locator("script").count() == 0
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert faults == []
    context.close()


def table_on(page, name):
    """Each row as a mapping from column to text."""
    return page.locator(f'[data-table="{name}"]').evaluate(
        """(table) => [...table.tBodies[0].rows].map((row) => Object.fromEntries([...row.cells].map(
            (cell, n) => [table.rows[0].cells[n].dataset.key, [...cell.childNodes]
            .filter((each) => each.tagName != "SUP")
            .map((each) => each.textContent).join("").trim()])))"""
    )


def assert_shows(text, expected, column):
    """To the last digit shown. Accuracies are shown as percentages."""
    digits = text.replace(",", "").removesuffix("†")
    expected = min(expected * 100, 100) if "accuracy" in column else expected
    unit = 10.0 ** -len(digits.partition(".")[2])
    assert float(digits) == pytest.approx(max(expected, 0), abs=0.501 * unit), column


def assert_same_numbers_as_runs_csv(page, runs_csv):
    columns = ("accuracy", "samples_per_s", "train_s", "peak_memory_mb")
    runs = read_rows(runs_csv)
    by_name = {(run["experiment"], run["framework"], run["seed"]): run for run in runs}
    shown = table_on(page, "runs")
    assert len(shown) == len(runs)
    for row in shown:
        run = by_name[row["experiment"], row["framework"], row["seed"]]
        for column in columns:
            if run[column]:
                assert_shows(row[column], float(run[column]), column)
            else:
                assert row[column] == "–"

    means = table_on(page, "results")
    assert len(means) == len({name[:2] for name in by_name})
    for row in means:
        name = (row["experiment"], row["framework"], "ok")
        finished = [r for r in runs if (r["experiment"], r["framework"], r["status"]) == name]
        clean = [run for run in finished if run["marks"] in ("", "cached_features")]
        for column in columns if finished else ():
            timed = column.endswith("_s") and len(clean) > 1
            values = [float(run[column]) for run in (clean if timed else finished)]
            expected = [statistics.fmean(values)]
            if len(values) == 2:
                expected += values
            elif len(values) > 2 and column == "accuracy":
                half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
                expected += [expected[0] - half, expected[0] + half]
            elif len(values) > 2:
                half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(np.log(values))
                expected += list(expected[0] * np.exp([-half, half]))
            for text, value in zip(re.split("–| and | ", row[column]), expected, strict=True):
                assert_shows(text, value, column)
