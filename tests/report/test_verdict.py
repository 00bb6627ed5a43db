import numpy as np
import pytest
from harness.synthetic import Study, two_presets
from scipy import stats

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


def test_the_verdict_names_the_winner_the_margin_the_preset_and_the_hardware(tmp_path):
    summary = two_presets(tmp_path).summary()
    low, high = np.exp(stats.ttest_rel(np.log(FAST), np.log(SLOW)).confidence_interval())
    lead, stock, *_, grounds = summary["verdict"]
    assert lead.startswith(
        "With the tuned preset on Test CPU, tensorflow trains 2.00× as fast as paddle "
        f"(95% interval {low:.2f}–{high:.2f}×, 3 seeds), with no clear difference in accuracy"
    )
    assert stock.startswith("With the stock preset, tensorflow trains 2.00×")
    assert "In paddle, tuned trains 4.00× as fast as stock" in said(summary, "verdict")
    assert grounds.startswith("Parity holds")
    assert summary["comparisons"][0]["speed_ratio"]["interval"] == pytest.approx([low, high])
    assert summary["comparisons"][-1]["notes"] == ["crosses preset (stock against tuned)"]
    assert summary["warnings"] == []


def test_the_winners_are_named_whichever_comes_first_in_the_study(study):
    study.add("base", "tensorflow", SLOW, [0.95, 0.961, 0.94])
    lead = study.add("base", "paddle", FAST, [0.85, 0.86, 0.842]).summary()["verdict"][0]
    assert "paddle trains 2.00× as fast as tensorflow" in lead
    assert "tensorflow is more accurate by 9.97 points" in lead


def test_of_three_frameworks_the_two_fastest_lead(study):
    for name, factor in (("slow", 1), ("middle", 2), ("quick", 3)):
        study.add("base", name, [factor * speed for speed in SLOW])
    assert "quick trains 1.50× as fast as middle" in study.summary()["verdict"][0]


def test_noise_is_no_clear_difference(study):
    study.add(speeds=[1000, 1300, 900]).add("base", "paddle", [1100, 950, 1000])
    assert "no clear difference in speed" in study.summary()["verdict"][0]


def test_a_difference_that_only_an_uncorrected_test_would_call_is_not_called(study):
    speeds = [1100, 1200, 1130]
    assert 0.025 < stats.ttest_1samp(np.log(speeds), np.log(1000)).pvalue < 0.05
    summary = study.add(speeds=speeds).add("base", "paddle", [1000] * 3).summary()
    assert "no clear difference in speed" in summary["verdict"][0]
    assert "not beyond chance among 2 tests" in summary["verdict"][0]


def test_one_seed_has_no_interval_and_no_winner(study):
    summary = study.add(speeds=[2000]).add("base", "paddle", [1000]).summary()
    assert "measured 2.00× as fast as paddle, but one seed cannot" in summary["verdict"][0]
    assert summary["experiments"]["base"]["paddle"]["accuracy"]["interval"] is None
    assert not summary["comparisons"][0]["speed_ratio"]["clear"]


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
    assert "measured 2.00×" in summary["verdict"][0]
    assert "disturbed runs are no fair test" in summary["verdict"][0]
    assert not summary["comparisons"][0]["speed_ratio"]["clear"]
    assert "Too few clean runs of base · tensorflow" in said(summary)


def test_cached_features_never_pass_for_the_whole_networks_speed(study):
    cached = {seed: ["cached_features"] for seed in range(3)}
    study.add("frozen", speeds=[90_000] * 3, marks=cached).add(
        "frozen", "paddle", SLOW, marks=cached
    )
    summary = study.add("whole", speeds=FAST).add("whole", "paddle", SLOW).summary()
    lead, frozen, *_ = summary["verdict"]
    assert "For whole" in lead and "2.00×" in lead
    assert "cached features, not the whole network" in frozen
    assert "gflop_per_s" not in summary["experiments"]["frozen"]["paddle"]
    across = [each for each in summary["comparisons"] if each["between"] == "experiments"]
    assert [each["speed_ratio"] for each in across] == [None, None]


def test_a_failed_parity_check_opens_the_verdict_and_names_the_layer(study):
    study.add(speeds=FAST).add("base", "paddle", SLOW).check_parity(error=0.5)
    summary = study.summary()
    assert summary["verdict"][0].startswith("Parity failed, so this is not like for like")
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
    assert "optimizer.lr=2 leads grid" in summary["verdict"][0]
    assert "clearly ahead" in summary["verdict"][0]
    assert summary["warnings"] == []


def test_a_sweep_with_no_validation_split_warns_against_choosing_by_it(study):
    summary = sweep(study, {1: (0.9, 0), 2: (0.9, 0), 3: (0.5, 0)}, validated=False)
    assert "no validation split" in said(summary)
    assert "no clear difference from 1 other" in summary["verdict"][0]


def test_a_setting_that_diverges_does_not_win_on_its_surviving_seeds(study):
    summary = sweep(study, {1: (0.95, 0.95), 2: (0.8, 0.8)}, diverging=1)
    assert summary["sweeps"][0]["ranking"][0] == "grid,optimizer.lr=2"


def test_a_sweep_of_presets_compares_speed_and_ranks_no_accuracy(study):
    for preset, speeds in (("stock", SLOW), ("tuned", FAST)):
        swept = {"execution.preset": preset}
        study.add(f"p,execution.preset={preset}", speeds=speeds, swept=swept, preset=preset)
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
