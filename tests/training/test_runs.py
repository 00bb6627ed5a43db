"""Whole runs in the real frameworks: reruns, resumes, freezing, precision and timing."""

from types import SimpleNamespace

import numpy as np
import pytest
from harness.lab import FRAMEWORKS, Lab
from harness.support import read_rows, tiny_study, write_npz

from crosstrain.errors import CrosstrainError
from crosstrain.machine.usage import EnergyMeter
from crosstrain.stages.check import check_experiment
from crosstrain.training.checkpoints import read_checkpoint
from crosstrain.training.specs import graph_of, starting_weights

pytestmark = pytest.mark.xdist_group("runs")
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)

STUDY = tiny_study(
    layers=[
        {"conv": {"filters": 8, "kernel": 3, "bias": False, "l2": 0.01}},
        "batch_norm",
        "relu",
        {"max_pool": {"size": 2}},
        "flatten",
        {"dropout": {"rate": 0.3}},
        {"dense": {"units": "classes"}},
    ],
    augment={"flip": True, "crop": 1},
    batch_size=20,  # Four steps an epoch, the last of them smaller.
    epochs=3,
)
FROZEN = {"freeze": ["conv1", "batch_norm1"], "augment": {}}


def step_file(outcome, step):
    return outcome.checkpoints / f"step-{step:08d}.safetensors"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("runs"))
    write_npz(lab.folder / "data.npz")
    runs = {framework: SimpleNamespace() for framework in FRAMEWORKS}

    def train(framework, *, after=None, patch=None, **changes):
        checkpoints = after.checkpoints if after else None
        return lab.train(
            lab.config(STUDY, **changes), framework, checkpoints=checkpoints, patch=patch
        )

    for framework, own in runs.items():
        own.straight = train(framework, keep_checkpoints="all")
        own.stopped = train(framework, patch=["sigterm_at", 6])
        own.shorter = train(framework, epochs=2)
        own.frozen = train(framework, **FROZEN)
        cache = ["features_kept_in", str(lab.folder)]
        own.cached = train(framework, cache_features=True, patch=cache, **FROZEN)
        own.diverged = train(framework, optimizer={"name": "sgd", "lr": 1e25})
    tf, paddle = runs["tensorflow"], runs["paddle"]
    tf.float16 = train("tensorflow", precision="mixed_float16")
    tf.bfloat16 = train("tensorflow", precision="mixed_bfloat16")
    tf.xla = train("tensorflow", execution={"xla": True})
    tf.fused = train("tensorflow", patch=["batch_norm_fused"], execution={"preset": "stock"})
    tf.overflows = train("tensorflow", precision="mixed_float16", input={"std": 0.01}, **FROZEN)
    paddle.cut_short = train("paddle", max_steps=6)
    paddle.to_damage = train("paddle", epochs=2)
    paddle.full_disk = train("paddle", patch=["full_disk_at_checkpoint", 8], keep_checkpoints=1)
    paddle.pruned = train("paddle", checkpoint_every=5, keep_checkpoints=2)
    paddle.slow_steps = train("paddle", patch=["slow_steps", 0.1])
    paddle.slow_input = train("paddle", patch=["slow_input", 0.2])
    paddle.crowded = train("paddle", patch=["busy_neighbours", 0.1])
    printed = lab.run()

    newest = step_file(paddle.to_damage, 8)
    content = bytearray(newest.read_bytes())
    content[-5] ^= 1
    newest.write_bytes(content)
    for (framework, own), other in zip(runs.items(), (paddle, tf), strict=True):
        own.continued = train(framework, after=own.stopped)
        own.lengthened = train(framework, after=own.shorter)
        own.adopted = train(framework, resume_from=str(step_file(other.straight, 4)))
        own.again = train(framework)
    paddle.uncut = train("paddle", after=paddle.cut_short)
    paddle.fell_back = train("paddle", after=paddle.to_damage)
    paddle.remade = train("paddle", after=paddle.straight, keep_checkpoints="all")
    return runs | {"printed": printed + lab.run(), "lab": lab}


def assert_identical(outcome, expected):
    assert outcome.files.model.read_bytes() == expected.files.model.read_bytes()
    assert outcome.losses == expected.losses
    scores = [[row["val_loss"] for row in read_rows(o.files.epochs)] for o in (outcome, expected)]
    assert scores[0] == scores[1]


def assert_close(outcome, expected):
    np.testing.assert_allclose(outcome.losses, expected.losses, rtol=1e-5)
    assert outcome.weights.keys() == expected.weights.keys()
    for name, value in outcome.weights.items():
        np.testing.assert_allclose(value, expected.weights[name], rtol=0, atol=5e-5, err_msg=name)


@each_framework
def test_a_rerun_in_another_process_gives_the_same_bytes(runs, framework):
    assert_identical(runs[framework].again, runs[framework].straight)


@each_framework
def test_sigterm_saves_first_and_the_run_goes_on_to_the_same_bytes(runs, framework):
    own = runs[framework]
    assert len(own.stopped.losses) == 7
    assert not own.stopped.files.record.exists()
    assert_identical(own.continued, own.straight)
    assert "resumed" in own.continued.record.marks
    assert "resumed" not in own.straight.record.marks


@each_framework
def test_raising_epochs_trains_only_the_new_one(runs, framework):
    own = runs[framework]
    assert_identical(own.lengthened, own.straight)
    assert read_rows(own.lengthened.files.steps)[:8] == read_rows(own.shorter.files.steps)


def test_a_run_cut_short_in_mid_epoch_leaves_no_half_epoch_in_a_longer_one(runs):
    assert [row["step"] for row in read_rows(runs["paddle"].cut_short.files.epochs)] == ["4", "6"]
    assert_identical(runs["paddle"].uncut, runs["paddle"].straight)


@each_framework
def test_the_other_frameworks_checkpoint_continues(runs, framework):
    adopted = runs[framework].adopted
    assert_close(adopted, runs[framework].straight)
    # The other framework's steps must not count in this one's throughput.
    assert {row["warmup"] for row in read_rows(adopted.files.steps)[:4]} == {"1"}


def test_a_checkpoint_of_another_optimizer_is_refused_before_training(runs):
    straight = runs["paddle"].straight
    changes = {"resume_from": str(step_file(straight, 4)), "optimizer": {"name": "sgd", "lr": 1}}
    with pytest.raises(CrosstrainError, match=r"resume_from: .* its optimizer state is not"):
        config, manifest = runs["lab"].config(STUDY, **changes), straight.record.dataset
        check_experiment(config, manifest, graph_of(config, manifest))


def test_a_damaged_checkpoint_falls_back_to_the_one_before(runs):
    assert (
        "step-00000008.safetensors: damaged (its checksum does not match); fall" in runs["printed"]
    )
    assert_identical(runs["paddle"].fell_back, runs["paddle"].straight)


def test_a_full_disk_is_explained_and_loses_no_checkpoint(runs):
    outcome = runs["paddle"].full_disk
    assert "the disk is full" in runs["printed"]
    assert list(outcome.checkpoints.iterdir()) == [step_file(outcome, 4)]
    assert read_checkpoint(step_file(outcome, 4)).header.position.step == 4


def test_only_the_newest_checkpoints_are_kept(runs):
    outcome = runs["paddle"].pruned
    assert sorted(outcome.checkpoints.iterdir()) == [step_file(outcome, 10), step_file(outcome, 12)]


def test_a_result_remade_from_its_last_checkpoint_keeps_its_measurements(runs):
    remade, straight = runs["paddle"].remade, runs["paddle"].straight
    assert_identical(remade, straight)
    assert remade.files.steps.read_text() == straight.files.steps.read_text()
    assert "resumed" not in remade.record.marks


@each_framework
def test_a_loss_that_is_not_finite_ends_the_run_and_names_the_step(runs, framework):
    diverged = runs[framework].diverged
    assert diverged.record.status == "diverged"
    assert diverged.record.diverged_at == len(diverged.losses) - 1 < 4
    assert list(np.isfinite(diverged.losses)) == [True] * diverged.record.diverged_at + [False]
    assert not diverged.files.model.exists()


@each_framework
def test_frozen_layers_keep_their_weights_and_statistics(runs, framework):
    frozen = runs[framework].frozen
    config = frozen.record.config
    start = starting_weights(config, graph_of(config, frozen.record.dataset), seed=0)
    moved = {name for name, value in frozen.weights.items() if (value != start[name]).any()}
    assert moved == {"dense1.weight", "dense1.bias"}
    assert frozen.record.trainable_parameters == 72 * 3 + 3


@each_framework
def test_cached_features_give_the_same_result_and_are_marked(runs, framework):
    own = runs[framework]
    assert_close(own.cached, own.frozen)
    assert "cached_features" in own.cached.record.marks


def test_the_batch_norm_kernel_that_tensorflow_uses_on_a_gpu_computes_the_same(runs):
    assert_close(runs["tensorflow"].fused, runs["tensorflow"].straight)


def test_xla_computes_the_same(runs):
    assert_close(runs["tensorflow"].xla, runs["tensorflow"].straight)


@pytest.mark.parametrize(("name", "rounding"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_mixed_precision_rounds_as_its_type_does(runs, name, rounding):
    mixed, full = getattr(runs["tensorflow"], name), runs["tensorflow"].straight
    # The first epoch, before an update that overflow skips can part the two runs.
    errors = np.abs(np.divide(mixed.losses, full.losses) - 1)[:4]
    assert rounding / 50 < errors.max() < rounding * 50
    assert {value.dtype.name for value in mixed.weights.values()} == {"float32"}


def test_float16_overflow_skips_the_update_and_lowers_the_scale(runs):
    outcome = runs["tensorflow"].overflows
    position = read_checkpoint(step_file(outcome, 12)).header.position
    assert outcome.record.status == "ok"
    assert 0 < position.updates < 12
    assert position.loss_scale.value == 2**15 / 2 ** (12 - position.updates)


def test_the_parts_of_the_wall_time_add_up(runs):
    for outcome in (runs["paddle"].straight, runs["tensorflow"].continued):
        parts = outcome.record.timing.model_dump()
        assert parts.pop("wall_s") == pytest.approx(sum(parts.values()))
        assert min(parts.values()) > 0
    timing, rows = (
        runs["paddle"].straight.record.timing,
        read_rows(runs["paddle"].straight.files.steps),
    )
    steps = timing.warmup_s + timing.training_s + timing.input_wait_s
    assert sum(float(row["seconds"]) for row in rows) == pytest.approx(steps)


def test_a_delay_in_the_step_shows_as_training_time(runs):
    outcome = runs["paddle"].slow_steps
    rows = read_rows(outcome.files.steps)
    assert min(float(row["seconds"]) - float(row["input_wait_s"]) for row in rows) >= 0.1
    # The first three steps and the first with the smaller batch are warm-up.
    assert outcome.record.timing.training_s >= 8 * 0.1
    speeds = [row["samples_per_s"] for row in read_rows(outcome.files.epochs)]
    assert speeds[0] == ""
    assert max(map(float, speeds[1:])) <= 20 / 0.1


def test_a_delay_in_the_input_shows_as_waiting(runs):
    timing = runs["paddle"].slow_input.record.timing
    assert timing.input_wait_s > timing.training_s


def test_a_run_whose_cores_others_take_is_marked(runs):
    assert "disturbed" in runs["paddle"].crowded.record.marks


def test_energy_is_absent_without_a_counter_and_survives_its_wrapping(tmp_path):
    assert EnergyMeter(on_gpu=False, powercap=tmp_path).read() is None
    zone = tmp_path / "intel-rapl:0"
    zone.mkdir()
    for name, value in (("name", "package-0"), ("energy_uj", 9e6), ("max_energy_range_uj", 1e7)):
        (zone / name).write_text(value if name == "name" else str(int(value)))
    meter = EnergyMeter(on_gpu=False, powercap=tmp_path)
    (zone / "energy_uj").write_text("2000000")
    assert meter.read() == 3
