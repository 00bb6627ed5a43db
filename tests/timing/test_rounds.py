"""The schedule and the stopping rule, on a simulated machine whose true speeds are known."""

import math
import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from scipy import stats

from crosstrain.events import sent_to
from crosstrain.report.analysis import measured
from crosstrain.study.schema import TimingOptions
from crosstrain.timing import stopping
from crosstrain.timing.rounds import Entry, Rounds
from crosstrain.timing.speeds import combined, log_speeds, without_drift

STEP_S = {"quick": 0.02, "slow": 0.03}
RATIO = {"quick": 1, "slow": -1}


class Machine:
    """A machine whose speed drifts, with a neighbour in bursts, and luck in each launch."""

    def __init__(self, seed, drift=0.0, bursts=0.0, luck=0.0, jitter=0.02, start_s=0.0):
        self.draw, self.now, self.level, self.burst_until = random.Random(seed), 0.0, 0.0, 0.0
        self.drift, self.bursts, self.luck, self.jitter = drift, bursts, luck, jitter
        self.start_s, self.order, self.sittings = start_s, [], []

    @contextmanager
    def launch(self, number, keys):
        self.now += self.start_s
        self.sittings.append(set(keys))
        yield {key: self._contender(key, self.draw.gauss(0, self.luck)) for key in keys}

    def _contender(self, key, luck):
        def turn(work, steps, lead_in):
            if work != "training":
                return None
            self.level += self.draw.gauss(self.drift / 20, self.drift)
            if self.draw.random() < self.bursts:
                self.burst_until = self.now + self.draw.expovariate(5)
            slowing = 2.5 if self.now < self.burst_until else 1
            step_s = (
                STEP_S[key]
                * slowing
                * math.exp(self.level + luck + self.draw.gauss(0, self.jitter))
            )
            self.now += (steps + lead_in) * step_s
            self.order.append(key)
            return steps, steps * step_s

        return SimpleNamespace(turn=turn)


def timed(machine, precision=0.05, budget=30, memory_mb=math.inf):
    entries = {key: Entry(seconds, memory_mb=600) for key, seconds in STEP_S.items()}
    options = TimingOptions(precision=precision, budget=budget)
    how = {"memory_mb": memory_mb, "clock": lambda: machine.now, "draw": machine.draw}
    rounds = Rounds(entries, [RATIO], options, machine.launch, **how)
    with sent_to(lambda _: None):
        rounds.run()
    speeds = {key: log_speeds(turns) for key, turns in rounds.turns.items()}
    return rounds, measured.over_launches(combined(RATIO, speeds).values())


def half_width(ratio):
    return ratio.interval[1] / ratio.value - 1


def misses(trials, memory_mb=math.inf, **noise):
    found = (timed(Machine(seed, **noise), memory_mb=memory_mb)[1] for seed in range(trials))
    return sum(not each.interval[0] <= 1.5 <= each.interval[1] for each in found)


@pytest.mark.parametrize(
    "noise",
    [
        {"drift": 0.02},
        {"bursts": 0.03},
        {"luck": 0.05},
        {"drift": 0.02, "bursts": 0.03, "luck": 0.03},
        {"drift": 0.01, "luck": 0.03, "memory_mb": 1000},
    ],
    ids=lambda noise: "+".join(noise),
)
def test_the_interval_covers_the_truth_19_times_in_20(noise):
    assert misses(400, **noise) <= stats.binom.ppf(0.99, 400, 0.05)


def test_a_plain_95_percent_interval_would_not_survive_the_stopping(monkeypatch):
    for module in (stopping, measured):
        monkeypatch.setattr(module, "STRICTNESS", 1)
    assert misses(800, luck=0.06) > stats.binom.ppf(0.99, 800, 0.05)


@pytest.mark.parametrize("launches", [2, 3, 5, 12, 300])
def test_the_rule_stops_on_the_interval_that_the_report_gives(launches):
    logs = {launch: random.Random(launch).gauss(0, 0.05) for launch in range(launches)}
    high = stats.ttest_1samp(list(logs.values()), 0).confidence_interval(0.975).high
    expected = math.expm1(high - stats.tmean(list(logs.values())))
    assert stopping.widest([{"a": 1}], {"a": logs}) == pytest.approx(expected, rel=1e-5)


def test_it_stops_at_the_precision_and_noise_buys_more_launches():
    quiet, noisy = (timed(Machine(0, luck=luck), budget=600) for luck in (0, 0.08))
    assert quiet[0].launches == 5 < noisy[0].launches
    assert half_width(quiet[1]) < half_width(noisy[1]) <= 0.05


@pytest.mark.parametrize("budget", [0.01, 3, 20])
def test_it_stops_at_the_budget_with_an_interval(budget):
    rounds, ratio = timed(Machine(0, luck=0.3), precision=0.001, budget=budget)
    assert budget <= rounds.spent_s < budget + 0.5
    assert ratio.n >= (2 if budget < 1 else 5)


def test_a_slow_start_buys_longer_launches_and_not_more():
    quick, slow = (timed(Machine(0, luck=0.3, start_s=s), 0.001, 120)[0] for s in (0, 30))
    assert slow.launches <= 8 < 60 < quick.launches


def test_each_round_has_everyone_once_in_random_order():
    timed(machine := Machine(0, luck=0.1))
    orders = Counter(zip(machine.order[::2], machine.order[1::2], strict=True))
    assert set(orders) == {("quick", "slow"), ("slow", "quick")}
    assert stats.binomtest(orders["quick", "slow"], orders.total()).pvalue > 0.001


def test_contenders_that_do_not_fit_together_take_turns_by_launch():
    for memory_mb, size in ((1200, 2), (1199, 1), (10, 1)):
        rounds, _ = timed(machine := Machine(0), memory_mb=memory_mb)
        assert ({len(each) for each in machine.sittings}, rounds.together) == ({size}, size == 2)


def test_a_speeds_own_interval_leaves_out_only_the_drift_that_all_share():
    draw = random.Random(0)
    drift = [draw.gauss(0, 0.3) for _ in range(2000)]
    logs = [{n: 5 + each + draw.gauss(0, 0.02) for n, each in enumerate(drift)} for _ in range(3)]
    own = list(without_drift(logs[0], logs).values())
    assert stats.tstd(own) == pytest.approx(0.02, rel=0.05)
    assert stats.tmean(own) == pytest.approx(stats.tmean(list(logs[0].values())))
