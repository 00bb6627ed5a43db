import math
from pathlib import Path

import numpy as np
import pytest
from harness.support import tiny_study
from PIL import Image

from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.data.prepared import Examples
from crosstrain.objectives import objective_of
from crosstrain.objectives.classification import Classification
from crosstrain.results.records import Manifest
from crosstrain.study.loading import resolve_study
from crosstrain.training.batches import Batches, ahead
from crosstrain.training.checkpoints import LossScale
from crosstrain.training.schedule import Schedule
from crosstrain.training.specs import graph_of
from crosstrain.training.transforms import Preprocessing

IMAGES = np.random.default_rng(0).integers(1, 256, (50, 6, 9, 3), dtype=np.uint8)
LAYERS = ["flatten", {"dropout": {"rate": 0.25}}, {"dense": {"units": "classes"}}]


def config_of(layers=LAYERS, **experiment):
    return resolve_study(tiny_study(layers=layers, **experiment), Path("study.yaml")).configs[0]


def batches(seed=0, process_group=None, **experiment):
    """Each image is a class of its own, so that a label says which one it is."""
    config = config_of(**experiment)
    manifest = Manifest(classes=tuple(map(str, range(50))), shape=(6, 9, 3), class_counts={})
    spec = NetworkSpec(graph_of(config, manifest), objective_of(config.experiment, manifest))
    examples = Examples({"inputs": IMAGES, "labels": np.arange(50)})
    return Batches(
        examples, np.asarray, config.experiment, spec, seed, process_group or ProcessGroup()
    )


def test_each_epoch_sees_every_example_once_in_a_new_order():
    epochs = [
        np.concatenate([batches().at(4 * e + s).fields["labels"] for s in range(4)]) for e in (0, 1)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(50))] * 2
    assert list(epochs[0]) != list(epochs[1])
    assert list(batches(seed=1).at(0).fields["labels"]) != list(epochs[0][:16])
    assert list(batches(shuffle=False).at(7).fields["labels"]) == [48, 49]


def test_augmented_images_are_the_flips_and_crops_of_their_originals():
    seen = set()
    for step in range(40):
        batch = batches(augment={"flip": True, "crop": 1}).at(step)
        for image, label in zip(batch.inputs, batch.fields["labels"], strict=True):
            padded = np.pad(IMAGES[label], ((1, 1), (1, 1), (0, 0)))
            (match,) = (
                (way, top, left)
                for way in (1, -1)
                for top, left in np.ndindex(3, 3)
                if np.array_equal(image, padded[:, ::way][top : top + 6, left : left + 9])
            )
            seen.add(match)
    assert len(seen) == 18


def test_dropout_drops_its_rate_and_draws_anew_each_step():
    first, second = (batches().at(step).fields["dropout/dropout1"] for step in (0, 1))
    assert first.mean() == pytest.approx(0.75, abs=0.03)
    assert (first != second).mean() == pytest.approx(2 * 0.75 * 0.25, abs=0.04)


def test_the_workers_shares_make_up_the_one_worker_batch():
    options = {"augment": {"flip": True, "crop": 2}}
    for step in (0, 3):
        whole = batches(**options).at(step)
        shares = [
            batches(process_group=ProcessGroup(rank, ("",) * 3), **options).at(step)
            for rank in range(3)
        ]
        filled = [share for share in shares if share.present]
        np.testing.assert_array_equal(np.concatenate([s.inputs for s in filled]), whole.inputs)
        masks = np.concatenate([share.fields["dropout/dropout1"] for share in filled])
        np.testing.assert_array_equal(masks, whole.fields["dropout/dropout1"])
        assert sum(share.fields["weights"].sum() for share in filled) == pytest.approx(1)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_enlarging_a_batch_matches_pillow(method):
    options = {"size": [16, 20], "resize": method, "mean": [0.1, 0.2, 0.3], "std": 0.5}
    resized = Preprocessing.of(config_of(input=options))(IMAGES[:1])[0]
    for channel, mean in enumerate(options["mean"]):
        plane = Image.fromarray(IMAGES[0, ..., channel].astype(np.float32))
        expected = np.asarray(plane.resize((20, 16), Image.Resampling[method.upper()]))
        np.testing.assert_allclose(resized[..., channel], (expected / 255 - mean) / 0.5, atol=1e-5)


def test_a_pretrained_backbone_supplies_only_the_statistics_that_the_study_leaves_out():
    layers = [{"resnet18": {"pretrained": True}}, *LAYERS]
    preprocessing = Preprocessing.of(config_of(layers, input={"mean": 0}))
    assert (preprocessing.mean, preprocessing.std) == ((0,), (0.229, 0.224, 0.225))


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"name": "step", "at": [1, {"epochs": 1}], "rate": 0.1}, [1, 0.1, 0.1, 0.1, 0.01, 0.01]),
        ({"name": "exponential", "steps": 2, "rate": 0.25}, [1, 0.5, 0.25, 0.125]),
        ({"name": "exponential", "steps": 2, "rate": 0.5, "staircase": True}, [1, 1, 0.5, 0.5]),
        ({"name": "cosine", "steps": 2, "warmup": {"epochs": 0.5}}, [0.5, 0.5, 0, 0]),
        ({"name": "cosine"}, [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]),
    ],
)
def test_a_schedule_multiplies_the_rate(schedule, factors):
    optimizer = {"name": "sgd", "lr": 2, "schedule": schedule}
    experiment = config_of(optimizer=optimizer, max_steps=6).experiment
    rates = [Schedule(experiment, 50).rate(experiment.optimizer, s) for s in range(len(factors))]
    assert rates == pytest.approx([2 * factor for factor in factors])


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_quiet_spell():
    scale = LossScale().after(overflowed=True)
    for _ in range(1999):
        scale = scale.after(overflowed=False)
    assert (scale.value, scale.after(overflowed=False).value) == (2**14, 2**15)


def test_scores_count_each_class_apart():
    labels, predicted = np.array([0, 0, 0, 0, 2]), np.array([0, 0, 0, 2, 1])
    # The last example's class comes sixth, and its mistake is the surest.
    logits = np.eye(6)[predicted] * np.arange(1.0, 6)[:, None]
    logits[4, 2] = -1
    objective = Classification(outputs=6)
    judged = objective.judge({"outputs": logits}, {"labels": labels})
    scores = objective.scores(judged, labels)
    assert (scores.accuracy, scores.balanced_accuracy, scores.top5) == (0.6, 0.375, 0.8)
    assert scores.per_class_accuracy == (0.75, None, 0, None, None, None)
    assert scores.confusion == ((0, 0, 3), (0, 2, 1), (2, 1, 1))
    assert [mistake.index for mistake in objective.mistakes(judged, labels, 5)] == [4, 3]


@pytest.mark.parametrize("at_once", [1, 8])
@pytest.mark.parametrize("count", [0, 1, 9, 10, 35])
def test_batches_come_in_order_and_few_are_made_ahead(count, at_once):
    keys, seen = iter(range(count)), []
    for made in ahead(str, keys, at_once=at_once):
        seen.append(made)
        assert count - keys.__length_hint__() - len(seen) <= 1 + at_once
    assert seen == [str(key) for key in range(count)]
