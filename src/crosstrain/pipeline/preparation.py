"""Plan all that comes before parity: downloads, data, models, and the check of how they fit."""

from collections.abc import Collection, Sequence
from pathlib import Path

from crosstrain.environments.virtual import Environment
from crosstrain.errors import naming
from crosstrain.files import key_of
from crosstrain.importers.proof.rehearsal import Batching
from crosstrain.models.model import imported_layers
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.dag import Dag, run_wildcards
from crosstrain.pipeline.imports import on_one_cpu, source_framework
from crosstrain.pipeline.keyed import KeyedExperiment
from crosstrain.pipeline.own_data import called_job
from crosstrain.pipeline.pins import pins_of
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.tokenizers import changed_padding, tokenizer_downloads
from crosstrain.stages.check import Checked, CheckJob
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.model import ModelJob
from crosstrain.stages.prepare import PrepareJob
from crosstrain.study.schema import ExperimentConfig


def plan_check(dag: Dag, wanted: Collection[str]) -> PlannedJob:
    """Plan one job for the `wanted` experiments, so that none trains while another is wrong."""
    study = dag.study
    runs: dict[str, dict[Path, tuple[str, Path]]] = {name: {} for name in study.experiments}
    for run in study.runs:
        keys, stamp = study.run_keys(run), dag.stamp_of("train", run_wildcards(run))
        folder = study.results.checkpoints(run.experiment, run.framework, run.seed)
        runs[run.experiment][stamp] = keys.result, folder / keys.trajectory
    needs, checked = list[PlannedJob](), []
    for name, keyed in study.experiments.items():
        data, lacks_files = _plan_data(dag, keyed), study.lacks_files(keyed.config)
        model = (_plan_import if name in study.imports else _plan_model)(dag, keyed, data)
        if name in wanted:
            needs += [data, model, *([] if lacks_files else _plan_backbones(dag, keyed.config))]
            has_files = not (keyed.upstream or lacks_files)
            places = {"data": keyed.data, "graph": keyed.graph}
            checked.append(
                Checked(config=keyed.config, has_files=has_files, runs=runs[name], **places)
            )
    job = CheckJob(
        study_file=study.loaded.file, results=study.results.folder, experiments=tuple(checked)
    )
    return dag.add(job, "check", "check", {}, needs)


def _plan_data(dag: Dag, keyed: KeyedExperiment) -> PlannedJob:
    dataset, name, key = keyed.config.dataset, keyed.config.experiment.dataset, keyed.keys.data
    if planned := dag.jobs.get(dag.stamp_of("prepare", {"data": key})):
        return planned
    place = f"{dag.study.loaded.file}: datasets.{name}"
    if dataset.call:
        called = called_job(dataset, place, keyed.data, dag.study.sources.packages)
        own = Environment(called.name, called.lock) if called.lock else None
        return dag.add(called, key, f"prepare {name}", {"data": key}, environment=own)
    remote = (each for each in dataset.parts.values() if each.is_remote)
    needs = [_plan_download(dag, DownloadJob(place=place, dataset=part), name) for part in remote]
    tokenizer, fetched = None, list[PlannedJob]()
    for tokenizer in tokenizer_downloads(dag.study.results, keyed, f"{place}.tokenizer"):
        fetched = [_plan_download(dag, tokenizer, needs=fetched)]
    job = PrepareJob(
        place=place,
        dataset=dataset,
        objective=keyed.config.objective,
        digest=keyed.inputs.source,
        folder=keyed.data,
        tokenizer=tokenizer,
    )
    # The arrays do not hold the padding's id, so only a graph that does retrains its runs.
    padding = changed_padding(keyed, tokenizer)
    content = key if padding is None else key_of(key, padding)
    return dag.add(job, key, f"prepare {name}", {"data": key}, needs + fetched, content=content)


def _plan_model(dag: Dag, keyed: KeyedExperiment, data: PlannedJob) -> PlannedJob:
    study, key, config = dag.study, keyed.keys.model, keyed.config
    job = ModelJob(study_file=study.loaded.file, config=config, data=keyed.data, graph=keyed.graph)
    # A graph is cheap, so new code makes it again. No run's key depends on it.
    content = key_of(key, study.sources.code.digest(stage_modules("model")))
    title = f"model {config.experiment.model}"
    return dag.add(job, key, title, {"model": key}, reads=[data], content=content)


def _plan_import(dag: Dag, keyed: KeyedExperiment, data: PlannedJob) -> PlannedJob:
    study, config, key = dag.study, keyed.config, keyed.keys.model
    if planned := dag.jobs.get(dag.stamp_of("model", {"model": key})):
        return planned
    sources, seeds = study.sources, tuple(sorted(study.loaded.study.seeds))
    with naming(place := f"{study.loaded.file}: models.{config.experiment.model}"):
        framework = source_framework(config, sources.packages)
        named = [sources.digest(file) for _, file in config.code_files]
        software = sources.software(framework).lock
    sharing = [each.config for each in study.experiments.values() if each.keys.model == key]
    batchings = tuple(sorted({Batching.of(each.experiment) for each in sharing}, key=repr))
    code = sources.code.digest(stage_modules("importing", framework.backend))
    job = ImportingJob(
        **keyed.job_fields(framework, seeds[0]) | {"config": on_one_cpu(config)},
        study_file=study.loaded.file,
        seeds=seeds,
        pins=pins_of(study.results, config, keyed.keys.data),
        batchings=batchings,
        key=key_of(key, named, seeds, code, software, repr(batchings)),
        imports=study.imports,
        experiments=tuple(each.name for each in sharing),
    )
    downloads = [
        _plan_download(
            dag, DownloadJob(place=place, hub_model=layer.hub_model, pin=job.pins.get(name))
        )
        for name, layer in imported_layers(config.model).items()
        if layer.hub_model
    ]
    return dag.add(
        job,
        key,
        f"model {config.experiment.model}",
        {"model": key},
        downloads,
        reads=[data],
        environment=dag.environment_of(job.config, framework),
        content=job.key,
        rule="model",
    )


def _plan_backbones(dag: Dag, config: ExperimentConfig) -> list[PlannedJob]:
    place = f"{dag.study.loaded.file}: models.{config.experiment.model}"
    return [
        _plan_download(dag, DownloadJob(place=place, backbone=each.kind), each.kind)
        for each in pretrained_backbones(config.model)
        if each.local_file is None
    ]


def _plan_download(
    dag: Dag, job: DownloadJob, name: str = "", needs: Sequence[PlannedJob] = ()
) -> PlannedJob:
    key = key_of(job.cache_entries[0].name, job.pin and job.pin.commit, repr(job.beside))
    title = f"download {job.hub_model.repository if job.hub_model else name}"
    return dag.add(job, key, title, {"download": key}, needs, environment=job.environment)
