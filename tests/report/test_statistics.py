from dataclasses import replace

import numpy as np
import pytest
from harness.synthetic import TEST_IMAGES, Study
from scipy import stats

from crosstrain import statistics
from crosstrain.report.analysis import analyse
from crosstrain.report.gate import judge
from crosstrain.report.measurements import Measurement, Measurements
from crosstrain.report.runs import read_source


def at_most_one_in_twenty(count, trials):
    """Not more than a true rate of 5% would give, once in a thousand simulations."""
    return count <= stats.binom.ppf(0.999, trials, 0.05)


@pytest.mark.parametrize("seeds", [2, 3, 5, 30])
def test_means_and_differences_match_scipy(seeds):
    first, second = np.random.default_rng(seeds).normal(5, 1, (2, seeds))
    paired = statistics.difference(dict(enumerate(first)), dict(enumerate(second)))
    apart = statistics.difference(dict(enumerate(first)), dict(enumerate(second * 3, start=100)))
    for ours, theirs in (
        (statistics.mean(list(first)), stats.ttest_1samp(first, 0)),
        (paired, stats.ttest_rel(first, second)),
        (apart, stats.ttest_ind(first, second * 3, equal_var=False)),
    ):
        assert ours.interval == pytest.approx(tuple(theirs.confidence_interval(0.95)))
        assert ours.p == pytest.approx(theirs.pvalue)


def test_a_band_matches_scipy_at_each_point():
    curves = np.random.default_rng(0).normal(size=(4, 6))
    high = stats.ttest_1samp(curves, 0).confidence_interval().high
    assert curves.mean(axis=0) + statistics.half_widths(curves) == pytest.approx(high)


def test_one_seed_gives_no_interval():
    assert statistics.mean([3.0]).interval is None
    assert statistics.difference({0: 3.0}, {0: 1.0, 1: 9.0}) == statistics.Estimate(2.0, 1)


def test_holm_multiplies_by_the_tests_left_and_keeps_the_order():
    assert statistics.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert statistics.holm([0.9, 0.6]) == [1, 1]


def test_a_lead_of_one_image_on_every_seed_proves_nothing():
    assert statistics.mean([0.001] * 3, resolution=0.001).p > 0.05
    assert statistics.mean([0.05] * 3, resolution=0.001).p < 0.001
    varied = [0.001, 0.001, 0.002]
    expected = stats.ttest_1samp(varied, 0).pvalue
    assert statistics.mean(varied, resolution=0.001).p == pytest.approx(expected)


def redrawn(source, rng, speed=lambda run: 1000, noise=0.05):
    """The same runs with fresh noise. Each seed's luck is shared by every run on that seed."""
    luck = rng.normal(0, 0.01, 10)

    def draw(run):
        score = round(rng.normal(0.9 + luck[run.id.seed], 0.002) * TEST_IMAGES) / TEST_IMAGES
        rate = speed(run) * rng.lognormal(-(noise**2) / 2, noise)
        figures = {"accuracy": score, "val_accuracy": score, "samples_per_s": rate}
        return [Measurement(run.subject, run.id.seed, *each) for each in figures.items()]

    return replace(
        source, measurements=Measurements(row for run in source.runs for row in draw(run))
    )


def study_of(folder, experiments, seeds, frameworks=("tensorflow", "paddle")):
    study = Study(folder)
    for number in range(experiments):
        for framework in frameworks:
            swept = {"optimizer.lr": number + 1}
            study.add("grid", framework, [1] * seeds, swept=swept, validation=0.0)
    return read_source(study.save())


@pytest.mark.parametrize("seeds", [2, 5])
def test_intervals_cover_the_truth_19_times_in_20(tmp_path, seeds):
    source, rng, trials = study_of(tmp_path, 1, seeds), np.random.default_rng(0), 1000
    covered = np.zeros(4)
    for _ in range(trials):
        drawn = redrawn(source, rng, lambda run: 1000 if run.id.framework == "paddle" else 1500)
        analysis = analyse([drawn])
        means, comparison = analysis.groups[0].estimates, analysis.comparisons[0]
        for position, (estimate, truth) in enumerate(
            [
                (means["samples_per_s"], 1500),
                (means["accuracy"], 0.9),
                (comparison.speed.estimate, 1.5),
                (comparison.score.estimate, 0),
            ]
        ):
            covered[position] += estimate.interval[0] <= truth <= estimate.interval[1]
    assert covered / trials == pytest.approx([0.95] * 4, abs=0.022)


def test_identical_set_ups_are_rarely_called_different_however_many_are_compared(tmp_path):
    source, rng, trials = study_of(tmp_path, 6, 3), np.random.default_rng(1), 400
    headline = details = winner = uncorrected = 0
    for _ in range(trials):
        analysis = analyse([redrawn(source, rng)])
        overall, *rest = analysis.comparisons
        headline += overall.speed.clear or overall.score.clear
        details += any(each.speed.clear or each.score.clear for each in rest)
        uncorrected += any(each.speed.clear_alone or each.score.clear_alone for each in rest)
        winner += all(analysis.rankings[0].behind.values())
    assert all(at_most_one_in_twenty(count, trials) for count in (headline, details, winner))
    assert uncorrected > trials / 3


def test_the_gate_rarely_fails_on_noise_and_nearly_always_on_a_real_loss(tmp_path):
    source, rng, trials = study_of(tmp_path, 1, 5), np.random.default_rng(2), 300

    def failures(speed, limit):
        pairs = (
            [replace(redrawn(source, rng, lambda _, v=v: v), label=name) for name, v in sides]
            for sides in [(("old", 1000), ("new", speed))] * trials
        )
        gates = (judge(analyse(pair), limit) for pair in pairs)
        return sum(any("speed" in each for each in gate.regressions) for gate in gates)

    assert at_most_one_in_twenty(failures(1000, limit=0), trials)
    assert failures(800, limit=10) > 0.95 * trials
