"""Plan an experiment's runs, and the parity checks that gate them."""

import itertools
from contextlib import suppress
from functools import partial
from typing import cast

from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.dag import Dag
from crosstrain.pipeline.imports import on_one_cpu
from crosstrain.pipeline.keyed import KeyedExperiment, KeyedStudy
from crosstrain.pipeline.keys import evaluation_key, key_of
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.stamps import read_stamp
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import ParityRecord, RunId
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.schema import Framework
from crosstrain.training.numerics import NUMERICS, Trained


def plan_parity(dag: Dag, keyed: KeyedExperiment, check: PlannedJob) -> list[PlannedJob]:
    """Return a gate for each framework but the first."""
    study, config = dag.study, keyed.config
    first, *others = study.loaded.frameworks_of(config)
    if not others:
        return []
    # The lowest seed, so that neither adding nor reordering seeds repeats the check.
    seed = min(study.loaded.study.seeds)

    def key_for(framework: Framework) -> str:
        version = study.versions[framework.name]
        return key_of(keyed.keys.parity, seed, framework.name, framework.backend, version)

    def add(job: ProbeJob | ParityJob, key: str, needs: list[PlannedJob]) -> PlannedJob:
        title = f"parity {config.name}/{job.framework.name}"
        return dag.add(job, key, title, [check, *needs], dag.environment_of(config, job.framework))

    probed = RunId(experiment=config.name, framework=first.name, seed=seed)
    shared = {
        "config": config,
        "seed": seed,
        "data": keyed.data,
        "graph": keyed.graph,
        "digests": keyed.inputs.files,
        "probe": dag.stamp_of("probe", key_for(first), probed),
    }
    probe = add(ProbeJob.model_validate(shared | {"framework": first}), key_for(first), [])
    # One that an earlier invocation left may be of other weights, or of another device.
    probe.is_done = lambda: False
    gates: list[PlannedJob] = []
    records = [study.results.parity(config.name, other.name) for other in others]
    for other, record in zip(others, records, strict=True):
        # The last waits for the rest, since it takes all to tell which one stands apart.
        earlier, judges = (list(gates), records) if other == others[-1] else ([], [])
        own = {"framework": other, "reference": first.name, "record": record, "judges": judges}
        job = ParityJob.model_validate(shared | own)
        gate = add(job, key_of(probe.key, key_for(other)), [probe, *earlier])
        gate.reads, gate.is_done = gate.reads + earlier, partial(_has_parity, dag, gate)
        gates.append(gate)
    return gates


def _has_parity(dag: Dag, gate: PlannedJob) -> bool:
    job = gate.spec.job
    assert isinstance(job, ParityJob)
    loaded = dag.study.loaded
    runs = (
        RunId(experiment=job.config.name, framework=framework.name, seed=seed)
        for framework in loaded.frameworks_of(job.config)
        for seed in loaded.study.seeds
    )
    if any(dag.training[run].is_pending for run in runs):
        # What trains must be vouched for on the kind of device that it trains on.
        found = _is_current(dag, gate)
    else:
        cannot_run = dag.study.lacks_files(job.config) and job.record.exists()
        found = cannot_run or read_stamp(gate.spec.stamp) is not None
    # A disagreement that was let through with a warning must stop a stricter study.
    if found and gate.spec.stops_on_disagreement:
        return ParityRecord.read(job.record).failure is None
    return found


def plan_runs(dag: Dag, keyed: KeyedExperiment, check: PlannedJob, gates: list[PlannedJob]) -> None:
    loaded, config = dag.study.loaded, keyed.config
    frameworks = loaded.frameworks_of(config)
    position = [each.name for each in loaded.configs].index(config.name)
    for (lap, seed), framework in itertools.product(enumerate(loaded.study.seeds), frameworks):
        run = RunId(experiment=config.name, framework=framework.name, seed=seed)
        environment = dag.environment_of(config, framework)
        training = _train_job(dag.study, run, framework)
        train = dag.add(training, training.keys.result, str(run), [check, *gates], environment)
        train.is_done, dag.training[run] = partial(_has_trained, dag, train), train
        evaluating = EvaluateJob(
            config=config,
            framework=framework,
            seed=seed,
            data=keyed.data,
            graph=keyed.graph,
            weights=RunFiles(training.run).model,
            output=training.run,
        )
        key = evaluation_key(training.keys.result, framework.backend)
        evaluate = dag.add(evaluating, key, str(run), [check, train], environment)
        evaluate.reads, evaluate.is_done = [train], partial(_is_current, dag, evaluate)
        # Frameworks take turns, and a different one leads each seed, so that a machine whose
        # speed drifts favours none of them.
        within = (frameworks.index(framework) - lap) % len(frameworks)
        before = len(loaded.study.frameworks) * (position + lap * len(loaded.configs))
        train.turn = evaluate.turn = 1 + before + within
        if model := dag.import_of(config.name):
            _plan_audit(dag, run, train, model).turn = train.turn
            # Now, since nothing asks whether a run is done while its import is pending.
            with suppress(CrosstrainError):
                _redo_if_wrong(train)


def _plan_audit(dag: Dag, run: RunId, train: PlannedJob, model: PlannedJob) -> PlannedJob:
    training, framework = train.spec.job, cast(ImportingJob, model.spec.job).framework
    assert isinstance(training, TrainJob)
    job = AuditJob(
        config=on_one_cpu(training.config),
        framework=framework,
        seed=run.seed,
        data=training.data,
        graph=training.graph,
        run=run,
        folder=training.run,
    )
    # The original reads the hub's files again, which only a pending import would fetch.
    needs = [train, *(each for each in model.needs if each.stage == "download")]
    code = dag.study.sources.code.digest(stage_modules("audit", framework.backend))
    environment = dag.environment_of(job.config, framework)
    audit = dag.add(job, train.key, str(run), needs, environment, content=code)
    audit.reads, audit.is_done = [train, model], partial(_is_current, dag, audit)
    return audit


def _train_job(study: KeyedStudy, run: RunId, framework: Framework) -> TrainJob:
    keyed, keys = study.experiments[run.experiment], study.run_keys(run)
    experiment, tracking = keyed.config.experiment, study.loaded.study.tracking
    names = (run.experiment, run.framework, run.seed)
    compared = study.loaded.frameworks_of(keyed.config)[1:]
    asks_for_checkpoints = (
        "checkpoint_every" in experiment.model_fields_set or experiment.keep_checkpoints == "all"
    )
    return TrainJob(
        config=keyed.config,
        framework=framework,
        seed=run.seed,
        data=keyed.data,
        graph=keyed.graph,
        digests=keyed.inputs.files,
        run=study.results.run(*names).folder,
        checkpoints=study.results.checkpoints(*names) / keys.trajectory,
        keys=keys,
        tracking=tracking if tracking.tensorboard or tracking.wandb else None,
        spares_checkpoints=not asks_for_checkpoints,
        pinned_steps=tuple(sorted(study.pinned_steps.get(run, ()))),
        parity=tuple(study.results.parity(run.experiment, each.name) for each in compared),
    )


def _has_trained(dag: Dag, planned: PlannedJob) -> bool:
    stamp = dag.current_stamp(planned)
    # An import's runs were judged as they were planned.
    if stamp and stamp.numerics < NUMERICS and not planned.spec.imported:
        _redo_if_wrong(planned)
    return stamp is not None and not planned.redo


def _redo_if_wrong(planned: PlannedJob) -> None:
    job = planned.spec.job
    assert isinstance(job, TrainJob)
    planned.fault = Trained.of(RunFiles(job.run), job.data).fault
    planned.redo = planned.fault is not None


def _is_current(dag: Dag, planned: PlannedJob) -> bool:
    return dag.current_stamp(planned) is not None
