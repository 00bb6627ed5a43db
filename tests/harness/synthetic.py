"""Results folders with known figures, written with the record classes and no training."""

import json
import math
import statistics
from datetime import UTC, datetime

import numpy as np

from crosstrain.report.analysis import analyse
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.summary import summary_json
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source
from crosstrain.results import records
from crosstrain.results.layout import Results
from crosstrain.results.timing import Check, HealthRecord, Timed, TimingRecord, Turn
from crosstrain.study.loading import resolve_study
from crosstrain.study.schema import TimingOptions

CLASSES = ("cat", "dog", "owl")
TEST_IMAGES = 3000
BATCH = 50
WARMUP_S = 2.0
FINISHED_AT = datetime(2026, 3, 14, tzinfo=UTC)


class Study:
    """`add` runs, then `save`."""

    def __init__(self, folder, name="demo"):
        self.results = Results(folder)
        self.name = name
        self.experiments = {}
        self.parents = {}
        self.runs = []
        self.parity = []
        self.index = {}
        self._speeds = {}

    def add(self, experiment="base", framework="tensorflow", speeds=(1000,), accuracies=0.9, **how):
        """One run for each speed. `marks` and `diverged` go by seed."""
        if isinstance(accuracies, float):
            accuracies = [accuracies] * len(speeds)
        seeds = how.pop("seeds", range(len(speeds)))
        marks, diverged = how.pop("marks", {}), how.pop("diverged", ())
        keys = ("options", "swept", "preset", "epochs")
        config = self._declare(experiment, **{key: how.pop(key) for key in keys if key in how})
        # No study file can hold the most hostile names, but a folder of results can.
        config = config.model_copy(update=how.pop("forged", {}))
        experiment = config.name
        self._speeds[experiment, framework] = statistics.geometric_mean(speeds)
        for seed, speed, accuracy in zip(seeds, speeds, accuracies, strict=True):
            self.runs.append(records.RunId(experiment=experiment, framework=framework, seed=seed))
            files = self.results.run(experiment, framework, seed)
            run = {"marks": marks.get(seed, ()), "diverged": seed in diverged}
            _write_run(files, self.runs[-1], config, speed, accuracy, **run, **how)
        return self

    def _declare(self, name, options=None, swept=None, preset="tuned", epochs=3):
        experiment = {
            "dataset": "pets",
            "model": "net",
            "optimizer": {"name": "adam", "lr": 0.01},
            "execution": {"preset": preset},
            "batch_size": BATCH,
            "epochs": epochs,
            **(options or {}),
        }
        if swept:
            name = name.partition(",")[0]
            experiment["sweep"] = {key: [value] for key, value in swept.items()}
        self.experiments[name] = experiment
        layers = [{"conv": {"filters": 2, "kernel": 3}}, "flatten", {"dense": {"units": "classes"}}]
        if any("loss" in each for each in self.experiments.values()):
            layers = [{"torch": {"call": "own.py:Net"}}]
        document = {
            "name": "demo",
            "frameworks": ["tensorflow", "paddle"],
            "seeds": [0],
            "datasets": {"pets": {"npz": "pets.npz"}},
            "models": {"net": {"layers": layers}},
            "experiments": self.experiments,
        }
        loaded = resolve_study(document, self.results.folder / "study.yaml")
        self.parents = loaded.parents
        return next(config for config in loaded.configs if config.declared_as == name)

    def check_parity(self, experiment="base", framework="paddle", error=1e-7):
        comparisons = [
            records.Comparison(
                quantity=name, error=size, tolerance=limit, ok=size < limit, layer=at
            )
            for name, size, limit, at in (
                ("logits", 3e-7, 1e-4, "dense1"),
                ("gradient", error, 1e-2, "conv1"),
            )
        ]
        records.ParityRecord(
            experiment=experiment,
            framework=framework,
            reference="tensorflow",
            comparisons=comparisons,
        ).write(self.results.parity(experiment, framework))
        self.parity.append((experiment, framework))
        return self

    def time(
        self,
        speeds=None,
        noise=0.01,
        launches=6,
        seed=0,
        foreign=0.0,
        hardware="Test CPU",
        stock=None,
    ):
        """Add rounds, at the runs' own speeds but for `speeds`, by (experiment, framework).

        `stock` has the speeds of stock twins, in the same form.
        """
        rng, contenders, keys, twins = np.random.default_rng(seed), [], {}, {}
        entries = [(keys, "", *each) for each in (self._speeds | (speeds or {})).items()]
        entries += [(twins, " stock", *each) for each in (stock or {}).items()]
        for named, preset, (experiment, framework), speed in entries:
            key = named.setdefault(experiment, {})[framework] = f"{experiment} {framework}{preset}"
            turns = [
                Turn(work=work, launch=launch, round=0, samples=size, seconds=size / rate)
                for launch in range(launches)
                for work, size, gain in (
                    ("training", 500, 1),
                    ("latency", 9, 0.3),
                    ("inference", 500, 3),
                )
                for rate in [gain * speed * math.exp(rng.normal(0, noise))]
            ]
            shares = {"convolution": 0.6, "elementwise and other": 0.3, "outside kernels": 0.1}
            contenders.append(
                Timed(
                    key=key,
                    experiment=experiment,
                    framework=framework,
                    machine=_machine(hardware, None),
                    placement=records.WorkerPlacement(device="cpu", threads=2),
                    versions={},
                    compile_s=1.5,
                    kernel_shares=shares,
                    turns=turns,
                )
            )
        TimingRecord(
            options=TimingOptions(),
            contenders=contenders,
            together=True,
            foreign_cpu_shares=[foreign] * launches,
            finished_at=FINISHED_AT,
        ).write(self.results.timing("rounds"))
        self.index["timing"] = records.TimingIndex(
            options=TimingOptions(), contenders=keys, stock=twins
        )
        return self

    def save(self):
        records.StudyIndex(
            name=self.name,
            runs=self.runs,
            parity=self.parity,
            extends=self.parents,
            command="crosstrain run study.yaml",
            **self.index,
        ).write(self.results.index)
        return self.results

    def summary(self):
        """summary.json, without the cost of drawing anything."""
        analysis = analyse([read_source(self.save())])
        return json.loads(summary_json(analysis, verdict(analysis), cautions(analysis)))


def two_presets(folder):
    """The default study's shape. TensorFlow is about twice as fast, and no more accurate."""
    study = Study(folder)
    for preset, scale in (("tuned", 4), ("stock", 1)):
        for framework, speeds, accuracies in (
            ("tensorflow", [2000, 2060, 1970], [0.901, 0.912, 0.896]),
            ("paddle", [1000, 1020, 995], [0.903, 0.909, 0.897]),
        ):
            fast = [scale * speed for speed in speeds]
            study.add(preset, framework, fast, accuracies, preset=preset, job="same")
        study.check_parity(preset)
    return study


def four_frameworks(folder):
    """PyTorch and TensorFlow tie under `stock`."""
    study = Study(folder)
    speeds = {"tensorflow": (2000, 5200), "paddle": (1000, 4000), "torch": (2020, 3000)}
    for position, preset in enumerate(("stock", "tuned")):
        for framework, both in (speeds | {"jax": (600, 4600)}).items():
            scores = [0.901, 0.912, 0.896 + len(framework) / 3000]
            study.add(preset, framework, [both[position]] * 3, scores, preset=preset, job="same")
            if framework != "tensorflow":
                study.check_parity(preset, framework)
    return study.time()


def benchmarked(folder, hardware, factor=1.0, failing=()):
    study = Study(folder, "machine")
    for workload, speed in (("convolutional", 10_000), ("dense", 40_000)):
        for framework, share in (("tensorflow", 1), ("paddle", 0.5)):
            study.add(workload, framework, [speed * share * factor], 0.1, hardware=hardware)
    checks = [
        Check(check=name, ok=name not in failing, detail="what was found")
        for name in ("arithmetic", "rerun", "sustained speed")
    ]
    HealthRecord(checks=checks, product_gflop_per_s=100 * factor).write(study.results.health)
    study.index["benchmark"] = 1
    return study.time(hardware=hardware, seed=len(hardware))


def everything(folder, rates=(0.001, 0.01, 0.1), batches=(32, 64)):
    """A study that fills every section of the report."""
    study, rng = Study(folder), np.random.default_rng(0)

    def add(name, speed, accuracy, **how):
        for framework, factor in (("tensorflow", 1.4), ("paddle", 1)):
            speeds = speed * factor * rng.normal(1, 0.02, 3)
            accuracies = accuracy + rng.normal(0, 0.004, 3)
            study.add(
                name, framework, speeds.tolist(), accuracies.tolist(), validation=0.003, **how
            )

    for batch in batches:
        for rate in rates:
            add(
                f"grid,batch_size={batch},optimizer.lr={rate}",
                500 * batch**0.5,
                0.9 - 0.02 * math.log10(rate / 0.01) ** 2,
                swept={"batch_size": batch, "optimizer.lr": rate},
                options={"batch_size": batch},
                diverged=[0, 1, 2] if (rate, batch) == (rates[-1], batches[0]) else [],
            )
    for workers in (1, 2, 4):
        swept = {"distribute.workers": workers}
        name = f"scale,distribute.workers={workers}"
        add(name, 5000 * workers**0.8, 0.88, swept=swept, workers=workers)
    cached = {seed: ["cached_features"] for seed in range(3)}
    add("frozen", 30000, 0.8, marks=cached, data="other", skipped=["a/b.jpg: truncated"])
    add("flip", 5000, 0.86, marks={0: ["disturbed"]}, diverged=[2])
    return study.check_parity("frozen").check_parity("flip", error=0.3)


def _write_run(
    files,
    run,
    config,
    speed,
    accuracy,
    *,
    marks,
    diverged,
    metric="accuracy",
    numerics=2,
    hardware="Test CPU",
    cpu=None,
    threads=2,
    workers=1,
    steps_per_epoch=20,
    validation=None,
    test_loss=0.5,
    classes=CLASSES,
    job=None,
    data="data",
    pictures=True,
    ending=None,
    **dataset,
):
    """`validation` is that split's accuracy less the test split's, or None for no such split."""
    batch, epochs = config.experiment.batch_size, config.experiment.epochs
    steps = 7 if diverged else epochs * steps_per_epoch
    seconds = [WARMUP_S, *[batch / speed] * (steps - 1)][:steps]
    scored = accuracy + (validation or 0)
    _write_curves(files, run.seed, seconds, batch, steps_per_epoch, scored, validation, diverged)
    for path in (files.steps, files.epochs):
        # Where the loss leads, it takes the accuracy's place.
        text = path.read_text().replace("loss", "unused" if metric == "loss" else "loss")
        path.write_text(text.replace("accuracy", metric))
    counts = {"train": (400,) * len(classes), "test": (TEST_IMAGES // len(classes),) * len(classes)}
    if validation is not None:
        counts["validation"] = counts["test"]
    parts = {"startup_s": 3.0, "warmup_s": sum(seconds[:1]), "training_s": sum(seconds[1:])}
    parts |= {"input_wait_s": 0.0, "evaluation_s": 0.5, "checkpoint_s": 0.1}
    records.RunRecord(
        config=config,
        framework=run.framework,
        backend="paddle" if run.framework == "paddle" else "tensorflow",
        seed=run.seed,
        status="diverged" if diverged else "ok",
        diverged_at=steps - 1 if diverged else None,
        steps=steps,
        parameters=1234,
        trainable_parameters=1200,
        flops_per_sample=2_000_000,
        dataset=records.Manifest(classes=classes, shape=(8, 8, 1), class_counts=counts, **dataset),
        keys=records.Keys(
            result="r", trajectory="t", job=job or run.experiment, data=data, code="c", lock="l"
        ),
        machine=_machine(hardware, cpu),
        placement=records.WorkerPlacement(device="cpu", threads=threads, workers=workers),
        versions={run.framework: "1.0", "python": "3.11"},
        tuning=("pools before the bias",) if config.experiment.execution.preset == "tuned" else (),
        timing=records.Timing(wall_s=sum(parts.values()), **parts),
        usage=records.Usage(peak_memory_mb=500 + run.seed),
        marks=marks,
        numerics=numerics,
        finished_at=FINISHED_AT,
        **(ending or {}),
    ).write(files.record)
    if diverged:
        return
    mistakes = [
        records.Mistake(index=index, label=index % 2, predicted=2, confidence=0.9)
        for index in range(4)
    ]
    records.Evaluation(
        classes=classes,
        test=_scores(accuracy, test_loss, len(classes), metric),
        validation=None if validation is None else _scores(scored, 0.4, len(classes), metric),
        mistakes=mistakes,
        latency_ms=0.8,
        inference_samples_per_s=3 * speed,
    ).write(files.evaluation)
    # The first examples are the wrong ones, and each seed has its own wrong answer.
    wrong = np.arange(TEST_IMAGES) < np.round(TEST_IMAGES * (1 - accuracy))
    np.save(files.predictions, np.where(wrong, 1 + run.seed, 0).astype(np.int32))
    if metric == "miou":
        np.save(files.mistakes, np.zeros((2, 3, 8, 8, 3), np.uint8))
    elif pictures:
        np.save(files.mistakes, np.arange(256, dtype=np.uint8).reshape(4, 8, 8, 1))


def _machine(hardware, cpu):
    return records.Machine(
        hardware=hardware, cpu=cpu or hardware, cores=2, memory_mb=8000, system="Linux"
    )


def _write_curves(files, seed, seconds, batch, steps_per_epoch, accuracy, validation, diverged):
    noise = np.random.default_rng(seed).normal(0, 0.02, len(seconds))
    steps = ["step,epoch,loss,l2_loss,accuracy,lr,samples,seconds,input_wait_s,warmup"]
    epochs = [
        "epoch,step,train_loss,train_accuracy,scored_on,val_loss,val_accuracy,samples_per_s,"
        "seconds,elapsed_s"
    ]
    for step, took in enumerate(seconds):
        left = (1 - (step + 1) / len(seconds)) ** 3
        loss, reached = 0.3 + left + noise[step], accuracy * (1 - 0.6 * left)
        if diverged and step == len(seconds) - 1:
            loss = math.nan
        epoch = step // steps_per_epoch + 1
        seen = min(1, reached - noise[step])
        steps.append(f"{step},{epoch},{loss},0,{seen},0.01,{batch},{took},0,{int(step == 0)}")
        if (step + 1) % steps_per_epoch == 0:
            split = "test" if validation is None else "validation"
            elapsed = sum(seconds[: step + 1])
            epochs.append(f"{epoch},{step + 1},{loss},{seen},{split},{loss},{reached},,1,{elapsed}")
    files.folder.mkdir(parents=True, exist_ok=True)
    files.steps.write_text("\n".join(steps) + "\n")
    files.epochs.write_text("\n".join(epochs) + "\n")


def _scores(accuracy, loss, classes, metric):
    if metric == "miou":
        pixels = [(40, 40, 30)] * classes
        return records.Scores(
            samples=TEST_IMAGES, loss=loss, miou=accuracy, dice=0.75, pixels=pixels
        )
    if metric != "accuracy":
        return records.Scores(samples=TEST_IMAGES, **{"loss": loss, metric: accuracy})
    each = TEST_IMAGES // classes
    right = round(each * accuracy)
    cells = [(label, label, right) for label in range(classes)]
    cells += [(label, (label + 1) % classes, each - right) for label in range(classes)]
    return records.Scores(
        samples=each * classes,
        loss=loss,
        accuracy=accuracy,
        top5=1.0,
        balanced_accuracy=accuracy,
        per_class_accuracy=[right / each] * classes,
        confusion=[cell for cell in cells if cell[2]],
    )
