"""Plan all that comes before parity: downloads, data, models, and the check of how they fit."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from crosstrain import hub
from crosstrain.data.sources.remote import download_folder
from crosstrain.environments.virtual import Environment
from crosstrain.errors import naming
from crosstrain.models.hub_model import HubModel
from crosstrain.models.pretrained import HUB_WEIGHTS, pretrained_backbones
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.dag import Dag
from crosstrain.pipeline.imports import ImportPlan
from crosstrain.pipeline.keyed import KeyedExperiment
from crosstrain.pipeline.keys import key_of
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.stamps import read_stamp
from crosstrain.pipeline.tokenizers import changed_padding, tokenizer_downloads
from crosstrain.stages.check import Checked, CheckJob
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.model import ModelJob
from crosstrain.stages.prepare import PrepareJob
from crosstrain.study.schema import ExperimentConfig


def plan_check(dag: Dag) -> PlannedJob:
    """Plan one job for the study, so that no experiment trains while another is wrong."""
    study = dag.study
    runs: dict[str, dict[Path, Path]] = {name: {} for name in study.experiments}
    for run in study.runs:
        keys = study.run_keys(run)
        folder = study.results.checkpoints(run.experiment, run.framework, run.seed)
        runs[run.experiment][dag.stamp_of("train", keys.result, run)] = folder / keys.trajectory
    needs: list[PlannedJob] = []
    checked = []
    for name, keyed in study.experiments.items():
        data, lacks_files = _plan_data(dag, keyed), study.lacks_files(keyed.config)
        plan_model = _plan_import if name in study.imports else _plan_model
        needs += [data, plan_model(dag, keyed, data)]
        if not lacks_files:
            needs += _plan_backbones(dag, keyed.config)
        checked.append(
            Checked(
                config=keyed.config,
                data=keyed.data,
                graph=keyed.graph,
                has_files=not (keyed.upstream or lacks_files),
                runs=runs[name],
            )
        )
    key = key_of(sorted(keyed.keys.result for keyed in study.experiments.values()))
    job = CheckJob(
        study_file=study.loaded.file, results=study.results.folder, experiments=tuple(checked)
    )
    # It runs before any job that needs it, since the disk's free space is in no key.
    return dag.add(job, key, "check", list(dict.fromkeys(needs)), is_done=lambda: False)


def _plan_data(dag: Dag, keyed: KeyedExperiment) -> PlannedJob:
    dataset, name = keyed.config.dataset, keyed.config.experiment.dataset
    place, needs = f"{dag.study.loaded.file}: datasets.{name}", []
    for part in (each for each in dataset.parts.values() if each.is_remote):
        tfds = Environment.bundled("tfds") if part.tfds else None
        folder, fetch = download_folder(part), DownloadJob(place=place, dataset=part)
        title = f"download {name}"
        needs.append(dag.add(fetch, key_of(folder.name), title, [], tfds, is_done=folder.exists))
    tokenizer, fetched = None, list[PlannedJob]()
    for tokenizer in tokenizer_downloads(dag.study.results, keyed, f"{place}.tokenizer"):
        assert tokenizer.hub_model
        fetched = [_plan_hub(dag, tokenizer, tokenizer.hub_model, fetched)]
    job = PrepareJob(
        place=place,
        dataset=dataset,
        is_regression=keyed.config.objective == "regression",
        digest=keyed.inputs.source,
        folder=keyed.data,
        tokenizer=tokenizer,
    )
    key, title, needs = keyed.keys.data, f"prepare {name}", [*needs, *fetched]
    stamp = dag.stamp_of("prepare", key)
    if not stamp.exists() or (padding := changed_padding(keyed, tokenizer)) is None:
        return dag.add(job, key, title, needs, is_done=lambda: bool(read_stamp(stamp)))
    # The arrays do not hold the padding's id, so only a graph that does retrains its runs.
    return dag.add(job, key, title, needs, content=key_of(key, padding))


def _plan_model(dag: Dag, keyed: KeyedExperiment, data: PlannedJob) -> PlannedJob:
    study, key, config = dag.study, keyed.keys.model, keyed.config
    job = ModelJob(study_file=study.loaded.file, config=config, data=keyed.data, graph=keyed.graph)
    # A graph is cheap, so new code makes it again. No run's key depends on it.
    content = key_of(key, study.sources.code.digest(stage_modules("model")))
    planned = dag.add(job, key, f"model {config.experiment.model}", [data], content=content)
    planned.reads = [data]
    return planned


def _plan_import(dag: Dag, keyed: KeyedExperiment, data: PlannedJob) -> PlannedJob:
    study, config = dag.study, keyed.config
    if planned := dag.import_of(config.name):
        return planned
    sharing = [e.config for e in study.experiments.values() if e.keys.model == keyed.keys.model]
    with naming(study.loaded.file):
        wanted = ImportPlan(study.loaded, config, study.results, keyed.keys, study.sources, sharing)
    planned = dag.add(
        wanted.job,
        keyed.keys.model,
        f"model {config.experiment.model}",
        [data, *(_plan_hub(dag, job, model) for job, model in wanted.downloads)],
        dag.environment_of(wanted.job.config, wanted.job.framework),
        content=wanted.content,
    )
    planned.reads, planned.is_done = [data], partial(wanted.is_done, planned.spec.stamp)
    return planned


def _plan_hub(
    dag: Dag, job: DownloadJob, model: HubModel, needs: Sequence[PlannedJob] = ()
) -> PlannedJob:
    timm = Environment.bundled("torch-import") if model.needs_timm else None
    title = f"download {model.repository}"
    key = key_of(model.folder.name, job.pin and job.pin.commit, repr(job.beside))
    is_cached = partial(hub.cached, model, job.pin, job.beside)
    return dag.add(job, key, title, list(needs), timm, is_done=lambda: bool(is_cached()))


def _plan_backbones(dag: Dag, config: ExperimentConfig) -> list[PlannedJob]:
    place = f"{dag.study.loaded.file}: models.{config.experiment.model}"
    return [
        dag.add(
            DownloadJob(place=place, backbone=backbone.kind),
            key_of(HUB_WEIGHTS[backbone.kind].sha256),
            f"download {backbone.kind}",
            needs=[],
            is_done=backbone.file.exists,
        )
        for backbone in pretrained_backbones(config.model)
        if backbone.local_file is None
    ]
