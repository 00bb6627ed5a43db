import re
from functools import partial

import numpy as np
import pytest
from harness.synthetic import Study, four_frameworks, two_presets
from scipy import stats

from crosstrain.report.analysis import analyse
from crosstrain.report.render.score_tables import differences_table
from crosstrain.report.render.tables import paper_tables
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source
from crosstrain.results.timing import read_timing

FAST, SLOW = [2000, 2060, 1970], [1000, 1020, 995]


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


def said(summary, part="warnings"):
    return " ".join(summary[part])


def sweep(study, scores, framework="paddle", diverging=None, validated=True):
    """`scores` maps a learning rate to its (test, validation) accuracy."""
    for rate, (test, validation) in scores.items():
        study.add(
            f"grid,optimizer.lr={rate}",
            framework,
            SLOW,
            [test + noise for noise in np.random.default_rng(rate).normal(0, 0.002, 3)],
            swept={"optimizer.lr": rate},
            validation=validation - test if validated else None,
            diverged=[0] if rate == diverging else [],
        )
    return study.summary()


def test_the_headline_has_the_winner_and_the_score_of_stock_and_the_next_line_its_conditions(
    tmp_path,
):
    summary = two_presets(tmp_path).summary()
    low, high = np.exp(stats.ttest_rel(np.log(FAST), np.log(SLOW)).confidence_interval())
    headline, conditions, tuned, parity, meaning = summary["verdict"]
    assert (
        headline
        == "Under stock, tensorflow trains 2.00× as fast as paddle; both reach 90.3% accuracy."
    )
    assert "stock preset · Test CPU · 2 threads · float32 · 3 seeds" in conditions
    assert "from the seeds' own runs, since the study has no timing stage" in conditions
    assert parity.startswith("Parity holds")
    assert tuned == "Under tuned, tensorflow trains 2.00× as fast as paddle."
    assert "crosstrain's rewrites" in meaning and "4.00× as fast as stock" in meaning
    ratio = summary["comparisons"][0]["speed_ratio"]
    assert ratio["interval"] == pytest.approx([low, high])
    assert (ratio["basis"], ratio["outcome"]) == ("seeds", "faster")
    assert summary["comparisons"][-1]["notes"][0] == "crosses preset (stock against tuned)"
    assert summary["warnings"] == []


def test_the_winners_are_named_whichever_comes_first_in_the_study(study):
    study.add("base", "tensorflow", SLOW, [0.95, 0.961, 0.94])
    lead = study.add("base", "paddle", FAST, [0.85, 0.86, 0.842]).summary()["verdict"][0]
    assert (
        lead == "With crosstrain's rewrites (tuned), paddle trains 2.00× as fast as tensorflow; "
        "tensorflow reaches 95.0% accuracy, and paddle 85.1%."
    )


def test_four_frameworks_make_one_ranking_in_which_a_tie_shares_its_rank(tmp_path):
    summary = four_frameworks(tmp_path).summary()
    stock, tuned, *_ = ([(r["rank"], r["name"]) for r in s["ranking"]] for s in summary["rankings"])
    assert stock == [(1, "torch"), (1, "tensorflow"), (3, "paddle"), (4, "jax")]
    assert tuned == [(1, "tensorflow"), (2, "jax"), (3, "paddle"), (4, "torch")]
    assert summary["verdict"][0].startswith(
        "Under stock, torch and tensorflow train fastest, up to 3.3"
    )
    assert len(summary["verdict"]) == 5


def test_no_reader_is_shown_a_ratio_under_one(tmp_path):
    analysis = analyse([read_source(four_frameworks(tmp_path).save())])
    figures = [row.get("speed_ratio") for table in paper_tables(analysis) for row in table.rows]
    assert min(each.estimate.value for each in figures if each) == 1
    assert not re.search(r"\b0\.\d+×", " ".join(verdict(analysis).sentences))


def test_a_headline_keeps_to_25_words_whatever_the_names(study):
    for name, factor in (("a", 1), ("b", 2), ("c", 3)):
        study.add("base", name, [factor * speed for speed in SLOW])
    assert "c trains fastest, 1.50× as fast as b and 3.00×" in study.summary()["verdict"][0]
    for words in (3, 30):
        study.index["display_names"] = {name: " ".join(name * words) for name in "abc"}
        assert len(study.summary()["verdict"][0].split()) <= 25


@pytest.mark.parametrize(
    ("speed", "noise", "outcome", "words"),
    [
        (2000, 0.01, "slower", "paddle trains 2.0"),
        (500, 0.01, "faster", "tensorflow trains "),
        (1030, 0.002, "equal", "train equally fast, to within 6%"),
        (1080, 0.002, "slower", "paddle trains 1.08×"),
        (1000, 0.2, "undecided", "6 launches left the interval too wide"),
    ],
)
def test_rounds_decide_whatever_the_runs_own_speeds_were(study, speed, noise, outcome, words):
    disturbed = {seed: ["disturbed"] for seed in range(3)}
    study.add(speeds=[10, 9000, 50], marks=disturbed).add("base", "paddle", SLOW)
    speeds = {("base", "tensorflow"): 1000, ("base", "paddle"): speed}
    summary = study.time(speeds, noise, foreign=0.7).summary()
    (comparison,) = summary["comparisons"]
    assert (comparison["speed_ratio"]["basis"], comparison["speed_ratio"]["outcome"]) == (
        "rounds",
        outcome,
    )
    assert words in said(summary, "verdict")
    assert summary["warnings"] == []
    first, second = (
        [-np.log(turn.seconds) for turn in each.turns if turn.work == "training"]
        for each in read_timing(study.results)[0].contenders
    )
    expected = np.exp(stats.ttest_rel(first, second).confidence_interval(0.975))
    assert comparison["speed_ratio"]["interval"] == pytest.approx(expected)


def test_rounds_give_latency_and_inference_and_keep_compiling_apart(study):
    summary = study.add().add("base", "paddle").time(noise=0).summary()
    rounds = summary["experiments"]["base"]["paddle"]["rounds"]
    means = [
        rounds[name]["mean"] for name in ("latency_ms", "inference_samples_per_s", "compile_s")
    ]
    assert means == pytest.approx([1000 / 300, 3000, 1.5])
    assert rounds["step_ms"]["convolution"] == pytest.approx(0.6 * 50)


def test_the_original_is_compared_with_each_framework_and_has_no_score(study):
    summary = study.add(speeds=SLOW).time({("base", "original"): 1500}, noise=0).summary()
    (comparison,) = summary["comparisons"]
    assert (comparison["second"], comparison["outcome"]) == ("original", "slower")
    assert comparison["accuracy_difference"] is None
    assert "the model's own code trains 1.49× as fast as tensorflow" in said(summary, "verdict")


def test_results_of_the_first_release_say_why_their_speed_is_from_seeds(study):
    summary = study.add(speeds=FAST, numerics=1).add("base", "paddle", SLOW, numerics=1).summary()
    assert "a version that took no rounds" in summary["verdict"][1]


def test_noise_among_seeds_is_undecided(study):
    study.add(speeds=[1000, 1300, 900]).add("base", "paddle", [1100, 950, 1000])
    headline, _, reason, *_ = study.summary()["verdict"]
    assert "trains faster is undecided" in headline and "×" not in headline
    assert "vary too much from seed to seed" in reason


def test_a_difference_that_only_an_uncorrected_test_would_call_is_not_called(study):
    speeds = [1100, 1200, 1130]
    assert 0.025 < stats.ttest_1samp(np.log(speeds), np.log(1000)).pvalue < 0.05
    summary = study.add(speeds=speeds).add("base", "paddle", [1000] * 3).summary()
    assert "undecided" in summary["verdict"][0]
    assert "not beyond chance among 2 tests" in summary["verdict"][2]


def test_one_seed_has_no_interval_and_no_winner(study):
    summary = study.add(speeds=[2000]).add("base", "paddle", [1000]).summary()
    assert "undecided" in summary["verdict"][0]
    assert "one seed cannot" in summary["verdict"][2]
    assert summary["experiments"]["base"]["paddle"]["accuracy"]["interval"] is None
    assert not summary["comparisons"][0]["speed_ratio"]["clear"]


def test_a_speeds_interval_never_reaches_zero(study):
    low, high = study.add(speeds=[100, 900]).summary()["experiments"]["base"]["tensorflow"][
        "samples_per_s"
    ]["interval"]
    assert low > 0 and low * high == pytest.approx(500**2)


def test_equal_scores_get_no_interval_but_a_count_of_the_examples_that_differ(study):
    study.add(speeds=FAST[:2]).add("base", "paddle", SLOW[:2]).check_parity()
    for seed, count in ((0, 3), (1, 5)):
        file = study.results.run("base", "paddle", seed).predictions
        np.save(file, np.load(file) + (np.arange(3000) < count).astype(np.int32))
    summary = study.summary()
    assert summary["comparisons"][0]["disagreement"] == {"examples": 4, "among": 3000}
    assert "disagree on 4 of 3,000 test examples, while two seeds disagree on 300" in said(
        summary, "verdict"
    )
    (row,) = differences_table(analyse([read_source(study.results)])).rows
    assert str(row["difference"]) == "0.00 (on every seed)"


def test_experiments_lead_with_their_scores_and_each_ones_difference_from_its_base(study):
    add = partial(study.add, speeds=SLOW, validation=0.0)
    add("a", accuracies=[0.90, 0.91, 0.905])
    add("b", accuracies=[0.93, 0.941, 0.934], options={"extends": "a"})
    summary = add("c", accuracies=[0.8, 0.81, 0.805], options={"extends": "b"}).summary()
    assert (
        summary["verdict"][0]
        == "b is the best of 3 experiments, at 93.5% validation accuracy, 3.0 points above a."
    )
    rows = [(row[1], row[4], row[5].split()[:1]) for row in summary["overview"][1:]]
    assert rows == [("b", "a", ["+3.00"]), ("a", "", []), ("c", "b", ["−13.00"])]


def test_a_steady_lead_over_many_experiments_is_called_though_no_single_one_is(study):
    rng = np.random.default_rng(0)
    for number in range(12):
        study.add(f"e{number}", "tensorflow", rng.normal(1200, 80, 3).tolist(), data=str(number))
        study.add(f"e{number}", "paddle", rng.normal(1000, 80, 3).tolist(), data=str(number))
    summary = study.summary()
    overall, *single = (each["speed_ratio"]["clear"] for each in summary["comparisons"])
    assert overall and sum(single) <= 1
    assert "on average over 12 experiments" in summary["verdict"][0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hardware": "Other"}, "hardware"),
        ({"cpu": "Another processor under the same label"}, "processor"),
        ({"threads": 8}, "threads"),
        ({"preset": "stock"}, "preset"),
        ({"options": {"precision": "mixed_bfloat16"}}, "precision"),
    ],
)
def test_other_conditions_are_never_pooled_and_crossing_them_is_said(tmp_path, change, named):
    mixed = Study(tmp_path / "a").add(speeds=[100, 110])
    summary = mixed.add(speeds=[900, 910], seeds=[2, 3], **change).summary()
    groups = summary["experiments"]["base"].values()
    assert [group["samples_per_s"]["mean"] for group in groups] == pytest.approx([105, 905])
    assert f"same {named}" in said(summary)

    crossed = Study(tmp_path / "b").add(speeds=FAST).add("base", "paddle", SLOW, **change)
    assert f"tensorflow with paddle crosses {named}" in said(crossed.summary())


@pytest.mark.parametrize("mark", ["profiled", "resumed", "disturbed"])
def test_a_marked_run_counts_for_accuracy_but_not_for_speed(study, mark):
    study.add(speeds=[2000, 2000, 5], accuracies=[0.9, 0.9, 0.6], marks={2: [mark]})
    summary = study.add("base", "paddle", [1000] * 3).summary()
    group = summary["experiments"]["base"]["tensorflow"]
    assert group["samples_per_s"]["mean"] == pytest.approx(2000)
    assert group["accuracy"]["mean"] == pytest.approx(0.8)
    assert summary["comparisons"][0]["speed_ratio"]["mean"] == pytest.approx(2)
    assert f"leave out 1 run ({mark})" in said(summary)


def test_with_too_few_clean_runs_speed_is_shown_marked_and_decides_nothing(study):
    study.add(speeds=FAST, marks={0: ["disturbed"], 1: ["disturbed"]})
    summary = study.add("base", "paddle", SLOW).summary()
    assert "undecided" in summary["verdict"][0]
    assert "disturbed runs are no fair test" in summary["verdict"][2]
    assert not summary["comparisons"][0]["speed_ratio"]["clear"]
    assert "Too few clean runs of base · tensorflow" in said(summary)


def test_cached_features_never_pass_for_the_whole_networks_speed(study):
    cached = {seed: ["cached_features"] for seed in range(3)}
    study.add("frozen", speeds=[90_000] * 3, marks=cached).add(
        "frozen", "paddle", SLOW, marks=cached
    )
    summary = study.add("whole", speeds=FAST).add("whole", "paddle", SLOW).summary()
    assert "2.00×" in summary["verdict"][0]
    assert "In frozen (cached features), with crosstrain's rewrites (tuned), tensorflow" in said(
        summary, "verdict"
    )
    assert "gflop_per_s" not in summary["experiments"]["frozen"]["paddle"]
    across = [each for each in summary["comparisons"] if each["between"] == "experiments"]
    assert [each["speed_ratio"] for each in across] == [None, None]


def test_a_failed_parity_check_opens_the_verdict_and_names_the_layer(study):
    study.add(speeds=FAST).add("base", "paddle", SLOW).check_parity(error=0.5)
    summary = study.summary()
    assert summary["verdict"][0].endswith(
        "did not compute the same thing, so this is no fair comparison."
    )
    assert "Parity holds" not in said(summary, "verdict")
    assert "did not compute the same thing" in said(summary)
    assert "gradient at layer conv1" in said(summary)


def test_a_parity_record_without_comparisons_is_a_warning_and_no_grounds(study):
    study.add(speeds=FAST).add("base", "paddle", SLOW).check_parity()
    study.results.parity("base", "paddle").write_text(
        '{"experiment": "base", "framework": "paddle", "reference": "tensorflow", '
        '"comparisons": []}'
    )
    summary = study.summary()
    assert "Parity holds" not in said(summary, "verdict")
    assert "Parity is inconclusive in base: nothing was compared" in said(summary)


def test_diverged_runs_are_counted_and_in_no_mean(study):
    summary = study.add(speeds=[100, 900, 100], diverged=[1]).summary()
    group = summary["experiments"]["base"]["tensorflow"]
    assert (group["runs"], group["diverged"], group["samples_per_s"]["seeds"]) == (3, 1, [0, 2])
    assert "1 of 3 runs diverged" in said(summary)


@pytest.mark.parametrize("survivors", [(), ("paddle",)])
def test_a_headline_gives_no_score_for_contenders_that_always_diverged(study, survivors):
    for framework, speeds in (("tensorflow", FAST), ("paddle", SLOW)):
        diverged = [] if framework in survivors else [0, 1, 2]
        study.add("steep", framework, speeds, preset="stock", diverged=diverged)
        study.add("gentle", framework, speeds)
    headline = study.time(noise=0).summary()["verdict"][0]
    assert headline == "Under stock, tensorflow trains 2.00× as fast as paddle."


def test_asynchrony_skipped_images_and_data_warnings_are_said(study):
    data = {"skipped": ["a.jpg: empty", "b.jpg: truncated"], "warnings": ["class owl is empty"]}
    warnings = said(study.add(marks={0: ["asynchronous"]}, **data).summary())
    assert "not repeatable bit for bit" in warnings
    assert "skipped 2 broken images" in warnings
    assert "Dataset pets: class owl is empty" in warnings


def test_a_sweep_is_ranked_by_validation_and_not_by_test(study):
    summary = sweep(study, {1: (0.95, 0.7), 2: (0.8, 0.9), 3: (0.85, 0.8)})
    (ranking,) = summary["sweeps"]
    assert [name[-1] for name in ranking["ranking"]] == ["2", "3", "1"]
    assert "optimizer.lr=2 is the best of 3 settings, at 90.0% validation" in summary["verdict"][0]
    assert summary["warnings"] == []


def test_settings_that_the_seeds_cannot_tell_apart_share_the_lead(study):
    summary = sweep(study, {1: (0.9, 0.9), 2: (0.9, 0.9), 3: (0.5, 0.5)})
    assert "and 1 other share the lead" in summary["verdict"][0]


def test_a_setting_that_diverges_does_not_win_on_its_surviving_seeds(study):
    summary = sweep(study, {1: (0.95, 0.95), 2: (0.8, 0.8)}, diverging=1)
    assert summary["sweeps"][0]["ranking"][0] == "grid,optimizer.lr=2"


def test_a_sweep_of_presets_compares_speed_and_ranks_no_accuracy(study):
    for preset, speeds in (("stock", SLOW), ("tuned", FAST)):
        swept = {"execution.preset": preset}
        study.add(
            f"p,execution.preset={preset}", speeds=speeds, swept=swept, preset=preset, job="same"
        )
    summary = study.summary()
    assert summary["sweeps"] == summary["warnings"] == []
    assert "p,execution.preset=tuned trains 2.00× as fast" in summary["verdict"][0]


@pytest.mark.parametrize("kind", ["strong", "weak"])
def test_scaling_gives_speed_up_and_efficiency_over_the_fewest_workers(study, kind):
    for workers, speed in ((8, 3000), (2, 1000), (4, 1800)):
        study.add(
            f"scale,distribute.workers={workers}",
            speeds=[speed, speed * 1.1],
            swept={"distribute.workers": workers},
            workers=workers,
            options={"batch_size": 16 * (workers if kind == "weak" else 8)},
        )
    summary = study.summary()
    (scaling,) = summary["scaling"]
    assert [each["speed_up"]["mean"] for each in scaling["points"]] == pytest.approx([1, 1.8, 3])
    assert [each["efficiency"]["mean"] for each in scaling["points"]] == pytest.approx(
        [1, 0.9, 0.75]
    )
    assert f"75% efficiency in {kind} scaling" in summary["verdict"][0]


def test_an_experiment_is_compared_with_the_one_that_it_extends(study):
    summary = study.add("a").add("b").add("c", options={"extends": "b"}).summary()
    pairs = [(each["first"], each["second"]) for each in summary["comparisons"]]
    assert pairs == [("b", "a"), ("c", "b")]
