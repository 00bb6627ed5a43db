"""A verdict between frameworks leads with `stock`, and says what it means."""

import pytest
from harness.support import read_rows
from harness.synthetic import Study, two_presets

from crosstrain.report.analysis import analyse
from crosstrain.report.render.latex import as_latex
from crosstrain.report.render.tables import paper_tables
from crosstrain.report.runs import read_source
from crosstrain.results.records import TimingIndex
from crosstrain.study.schema import TimingOptions
from crosstrain.timing.table import write_timing_table


def rivals(folder, *experiments, **how):
    """Under tuned Paddle is 1.25 times as fast."""
    study = Study(folder)
    for name in experiments or ["base"]:
        study.add(name, "tensorflow", [4000] * 3, data=name, **how)
        study.add(name, "paddle", [5000] * 3, data=name, **how)
    return study


def stock(*experiments):
    speeds = {"tensorflow": 1750, "paddle": 1000}
    return {(name, key): speed for name in experiments for key, speed in speeds.items()}


def test_stock_leads_even_where_tuned_has_the_other_winner(tmp_path):
    study = rivals(tmp_path).time(noise=0, stock=stock("base"))
    summary = study.summary()
    headline, conditions, beside, *_ = summary["verdict"]
    assert headline.startswith("Under stock, tensorflow trains 1.75× as fast as paddle;")
    assert "stock preset" in conditions
    assert beside == "Under tuned, paddle trains 1.25× as fast as tensorflow."
    titles, first, _ = summary["overview"]
    assert titles[2:4] == ["Speed, stock (× paddle)", "Tuned (× tensorflow)"]
    assert [cell[:4] for cell in first[2:4]] == ["1.75", "1.00"]
    (comparison,) = summary["comparisons"]
    tuned, plain = comparison["speed_ratio"], comparison["stock_speed_ratio"]
    assert (tuned["mean"], plain["mean"]) == pytest.approx((0.8, 1.75))
    assert plain.keys() == tuned.keys() and (plain["outcome"], plain["clear"]) == ("faster", True)
    assert [(each["preset"], each["ranking"][0]["name"]) for each in summary["rankings"]] == [
        ("stock", "tensorflow"),
        ("tuned", "paddle"),
    ]
    tables = {t.name: as_latex(t) for t in paper_tables(analyse([read_source(study.results)]))}
    for name in ("ranking", "comparisons"):
        assert tables[name].index("1.75") < tables[name].index("1.25")
    write_timing_table(study.results)
    rates = {
        row["framework"]: round(int(row["samples"]) / float(row["seconds"]))
        for row in read_rows(study.results.timing_table)
    }
    assert (rates["paddle"], rates["paddle (stock)"]) == (5000, 1000)


def test_every_comparison_over_several_experiments_has_its_stock_ratio(tmp_path):
    summary = rivals(tmp_path, "a", "b").time(noise=0, stock=stock("a", "b")).summary()
    ratios = [each["stock_speed_ratio"]["mean"] for each in summary["comparisons"]]
    assert ratios == pytest.approx([1.75] * 3)
    assert "1.75× as fast as paddle, on average over 2 experiments" in summary["verdict"][0]


def test_an_experiment_whose_twins_failed_does_not_take_stock_from_the_others(tmp_path):
    said = rivals(tmp_path, "a", "b").time(noise=0, stock=stock("b")).summary()["verdict"]
    assert "1.75×" in said[0] and "The ratios for a rank crosstrain's rewrites" in " ".join(said)


def test_stock_leads_among_the_findings_of_a_sweep(tmp_path):
    study, names = Study(tmp_path), [f"grid,optimizer.lr={rate}" for rate in (1, 2)]
    for rate, name in enumerate(names, 1):
        for framework, speed in (("tensorflow", 4000), ("paddle", 5000)):
            study.add(name, framework, [speed] * 3, swept={"optimizer.lr": rate}, validation=0.0)
    said = " ".join(study.time(noise=0, stock=stock(*names)).summary()["verdict"])
    assert "(stock), tensorflow trains 1.75× as fast as paddle; under tuned, paddle" in said


def test_a_stock_experiment_of_the_same_job_gives_the_ratio_without_rounds(tmp_path):
    tuned, plain, *between_experiments = two_presets(tmp_path).summary()["comparisons"]
    assert tuned["stock_speed_ratio"] == plain["speed_ratio"]
    assert [each["stock_speed_ratio"] for each in (plain, *between_experiments)] == [None] * 3


def test_with_no_stock_ratio_the_headline_says_that_it_ranks_the_rewrites(tmp_path):
    summary = rivals(tmp_path).summary()
    assert summary["verdict"][0].startswith("With crosstrain's rewrites (tuned), paddle trains")
    assert "not timed since the study has no timing stage" in " ".join(summary["verdict"])
    assert summary["comparisons"][0]["stock_speed_ratio"] is None


def test_equal_never_stands_without_its_margin(tmp_path):
    study = rivals(tmp_path).add("base", "torch", [5100] * 3, data="base")
    study.time({("base", "original"): 4100}, noise=0.001)
    wide = TimingOptions(precision=0.1)
    study.index["timing"] = TimingIndex(options=wide, contenders=study.index["timing"].contenders)
    summary = study.summary()
    texts = [*summary["verdict"], *(cell for row in summary["overview"] for cell in row)]
    equal = [text for text in texts if "equal" in text]
    assert len(equal) == 2 and all("within 20%" in text for text in equal)


def test_a_ratio_is_equal_only_if_it_is_within_the_margin_either_way_round(tmp_path):
    study = rivals(tmp_path).time({("base", "tensorflow"): 0.941 * 5000}, noise=0)
    assert study.summary()["comparisons"][0]["outcome"] == "slower"


@pytest.mark.parametrize("models", [("net", "net"), ("net", "port")])
def test_parity_says_what_was_compared_with_what(tmp_path, models):
    study = rivals(tmp_path, "a", "b").check_parity("a").check_parity("b")
    for file in tmp_path.glob("runs/b/*/*/run.json"):
        file.write_text(file.read_text().replace('"model": "net"', f'"model": "{models[1]}"'))
    (said,) = (each for each in study.summary()["verdict"] if each.startswith("Parity holds"))
    assert "tensorflow and paddle computed the same thing from crosstrain's graph of" in said
    assert ("net and port were not compared with each other" in said) == ("port" in models)
