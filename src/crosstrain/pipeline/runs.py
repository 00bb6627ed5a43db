"""Plan an experiment's runs, and the parity checks that gate them."""

import itertools

from crosstrain.files import key_of
from crosstrain.launch.job import WorkerJob
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.dag import Dag, run_wildcards
from crosstrain.pipeline.imports import on_one_cpu, source_framework
from crosstrain.pipeline.keyed import KeyedExperiment, KeyedStudy
from crosstrain.pipeline.keys import evaluation_key
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.results.layout import RunFiles, folder_name
from crosstrain.results.records import RunId
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.schema import Framework


def plan_parity(dag: Dag, keyed: KeyedExperiment, check: PlannedJob) -> list[PlannedJob]:
    """Return a gate for each framework but the first."""
    study, name = dag.study, keyed.config.name
    first, *others = study.loaded.frameworks_of(keyed.config)
    if not others:
        return []
    # The lowest seed, so that neither adding nor reordering seeds repeats the check.
    seed, digests = min(study.loaded.study.seeds), keyed.inputs.files

    def key_for(framework: Framework) -> str:
        version = study.versions[framework.name]
        return key_of(keyed.keys.parity, seed, framework.name, framework.backend, version)

    def wildcards(framework: Framework) -> dict[str, str]:
        return {"experiment": folder_name(name), "framework": folder_name(framework.name)}

    def add(
        job: WorkerJob, key: str, needs: list[PlannedJob], reads: list[PlannedJob]
    ) -> PlannedJob:
        title = f"parity {name}/{job.framework.name}"
        return _add(dag, job, key, title, wildcards(job.framework), [check, *needs], reads)

    file = dag.stamp_of("probe", wildcards(first)).with_suffix(".npz")
    probing = ProbeJob(**keyed.job_fields(first, seed), digests=digests, probe=file)
    probe, gates = add(probing, key_for(first), [], []), list[PlannedJob]()
    records = tuple(study.results.parity(name, other.name) for other in others)
    for other, record in zip(others, records, strict=True):
        # The last waits for the rest, since it takes all to tell which one stands apart.
        is_last = other == others[-1]
        job = ParityJob(
            **keyed.job_fields(other, seed),
            digests=digests,
            probe=file,
            reference=first.name,
            record=record,
            judges=records if is_last else (),
            stops_on_disagreement=study.loaded.study.parity.on_failure == "stop",
            pairs=study.parity_pairs,
            imports=study.imports,
        )
        gates.append(
            add(job, key_of(probe.spec.key, key_for(other)), [probe], gates if is_last else [])
        )
    return gates


def plan_runs(dag: Dag, keyed: KeyedExperiment, check: PlannedJob, gates: list[PlannedJob]) -> None:
    loaded, config = dag.study.loaded, keyed.config
    frameworks = loaded.frameworks_of(config)
    position = [each.name for each in loaded.configs].index(config.name)
    for (lap, seed), framework in itertools.product(enumerate(loaded.study.seeds), frameworks):
        run = RunId(experiment=config.name, framework=framework.name, seed=seed)
        job, names = _train_job(dag.study, run, framework), (str(run), run_wildcards(run))
        train = dag.training[run] = _add(dag, job, job.keys.result, *names, [check, *gates], [])
        weights = RunFiles(job.folder).model
        scoring = EvaluateJob(
            **keyed.job_fields(framework, seed), weights=weights, output=job.folder
        )
        key = evaluation_key(job.keys.result, framework.backend)
        own = [train, _add(dag, scoring, key, *names, [check], [train])]
        if config.name in dag.study.imports:
            own.append(_plan_audit(dag, keyed, train, job))
        # Frameworks take turns, and a different one leads each seed, so that a machine whose
        # speed drifts favours none of them.
        within = (frameworks.index(framework) - lap) % len(frameworks)
        before = len(loaded.study.frameworks) * (position + lap * len(loaded.configs))
        for planned in own:
            planned.turn = 1 + before + within


def _add(
    dag: Dag,
    job: WorkerJob,
    key: str,
    title: str,
    wildcards: dict[str, str],
    needs: list[PlannedJob],
    reads: list[PlannedJob],
) -> PlannedJob:
    """Add a job that reads its experiment's data, graph and starting weights."""
    study, name = dag.study, job.config.name
    data, model = dag.data_and_model(name)
    starts = [dag.training[each.run] for each in study.experiments[name].upstream]
    return dag.add(
        job,
        key,
        title,
        wildcards,
        [data, model, *needs],
        reads=[*reads, *starts, *dag.own_code_of(name)],
        environment=dag.environment_of(job.config, job.framework),
        unsettled=study.unsettled(name, job.framework.name),
    )


def _plan_audit(
    dag: Dag, keyed: KeyedExperiment, train: PlannedJob, trained: TrainJob
) -> PlannedJob:
    framework = source_framework(keyed.config, dag.study.sources.packages)
    data, model = dag.data_and_model(keyed.config.name)
    fields = keyed.job_fields(framework, trained.seed) | {"config": on_one_cpu(keyed.config)}
    job = AuditJob(**fields, folder=trained.folder)
    return dag.add(
        job,
        train.spec.key,
        train.spec.title,
        train.wildcards,
        [data, *downloads_of(model)],
        reads=[train, model],
        environment=dag.environment_of(job.config, framework),
        content=dag.study.sources.code.digest(stage_modules("audit", framework.backend)),
        unsettled=train.spec.unsettled,
    )


def downloads_of(model: PlannedJob) -> list[PlannedJob]:
    """An original reads the hub's files again, which only a pending import would fetch."""
    return [each for each in model.needs if each.stage == "download"]


def _train_job(study: KeyedStudy, run: RunId, framework: Framework) -> TrainJob:
    keyed, keys = study.experiments[run.experiment], study.run_keys(run)
    experiment, tracking = keyed.config.experiment, study.loaded.study.tracking
    names = (run.experiment, run.framework, run.seed)
    compared = study.loaded.frameworks_of(keyed.config)[1:]
    asks_for_checkpoints = (
        "checkpoint_every" in experiment.model_fields_set or experiment.keep_checkpoints == "all"
    )
    return TrainJob(
        **keyed.job_fields(framework, run.seed),
        digests=keyed.inputs.files,
        folder=study.results.run(*names).folder,
        checkpoints=study.results.checkpoints(*names) / keys.trajectory,
        keys=keys,
        tracking=tracking if tracking.tensorboard or tracking.wandb else None,
        spares_checkpoints=not asks_for_checkpoints,
        pinned_steps=tuple(sorted(study.pinned_steps.get(run, ()))),
        parity=tuple(study.results.parity(run.experiment, each.name) for each in compared),
    )
