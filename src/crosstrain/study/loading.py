"""From a study file to its validated experiments: `extends`, sweeps and cross-references."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crosstrain.errors import CrosstrainError, naming, suggest
from crosstrain.models.calls import WithEnvironment
from crosstrain.models.frameworks_of import frameworks_of
from crosstrain.models.layers.imported import HuggingFace, Imported
from crosstrain.models.model import Entry, Model, imported_layers
from crosstrain.sections import as_list, respelled
from crosstrain.study import sweeps
from crosstrain.study.datasets import TABLES, Dataset
from crosstrain.study.document import read_document, read_text
from crosstrain.study.experiments import Experiment
from crosstrain.study.problems import validate
from crosstrain.study.schema import ExperimentConfig, Framework, Study

MAX_RUNS = 20_000
_OUTSIDE = ("model.", "dataset.")
_IDENTITIES = {
    "torch": "torch.nn:Identity",
    "keras": "keras.layers:Identity",
    "paddle": "paddle.nn:Identity",
    "flax": "crosstrain.importers.flax.models:Identity",
}
Written = dict[str, dict[str, Any]]
"""The datasets, models and experiments before validation, by section and normalised name."""


@dataclass(frozen=True)
class LoadedStudy:
    file: Path
    study: Study
    configs: tuple[ExperimentConfig, ...]
    parents: dict[str, str]
    """The experiment that each one `extends`."""
    text: str | None = None
    """The file's text, before any override."""

    def frameworks_of(self, config: ExperimentConfig) -> list[Framework]:
        chosen = config.experiment.frameworks
        return [each for each in self.study.frameworks if chosen is None or each.name in chosen]


def load_study(file: Path, overrides: dict[str, Any] | None = None) -> LoadedStudy:
    """`overrides` maps dotted keys, such as `experiments.base.epochs`, to new values."""
    document = read_document(file)
    with naming(file):
        for key, value in (overrides or {}).items():
            _override(document, key, value)
        return replace(resolve_study(document, file), text=read_text(file))


def _override(document: dict[str, Any], key: str, value: Any) -> None:
    """An experiment's key on its own, such as `epochs`, goes to every experiment."""
    first, targets = key.partition(".")[0], [document]
    experiments = document.get("experiments")
    is_shorthand = first in Experiment.model_fields and first not in Study.model_fields
    if is_shorthand and isinstance(experiments, dict):
        targets = list(experiments.values())
    for target in targets:
        sweeps.set_value(target, key, value, key)


def resolve_study(document: dict[str, Any], file: Path) -> LoadedStudy:
    declared = document.get("experiments")
    if not isinstance(declared, dict):
        validate(Study, document)
    assert isinstance(declared, dict)
    merged = {name: _inherit(name, declared, ()) for name in declared}
    # A swept key needs no value of its own, so an experiment is checked with its first one.
    stand_ins = {name: _with_first_values(raw, name) for name, raw in merged.items()}
    study = validate(Study, {**document, "experiments": stand_ins})
    written: Written = {}
    for section in ("datasets", "models", "experiments"):
        raw = merged if section == "experiments" else document[section]
        if len(getattr(study, section)) < len(raw):
            raise CrosstrainError(f"{section}: two names differ only in how an accent is encoded")
        written[section] = dict(zip(getattr(study, section), raw.values(), strict=True))

    configs: list[ExperimentConfig] = []
    for name, experiment in study.experiments.items():
        grid = sweeps.combinations(experiment.sweep, f"experiments.{name}.sweep")
        if (len(configs) + len(grid)) * len(study.seeds) * len(study.frameworks) > MAX_RUNS:
            raise CrosstrainError(f"experiments.{name}: a study has at most {MAX_RUNS:,} runs")
        built = (_named_config(study, written, name, swept) for swept in grid)
        configs += {config.name: config for config in built}.values()
    _check_names(study, [config.name for config in configs])
    names = dict(zip(declared, study.experiments, strict=True))
    parents = {
        names[name]: names[_parent(raw["extends"], declared)]
        for name, raw in declared.items()
        if raw.get("extends") is not None
    }
    return LoadedStudy(file, study, tuple(configs), parents)


def _named_config(
    study: Study, written: Written, declared_as: str, swept: dict[str, Any]
) -> ExperimentConfig:
    """A swept 01 is named as text only where the number gives another experiment, as in a path."""
    config = _config(study, written, declared_as, swept)
    numbers, texts = respelled(swept, as_text=False), respelled(swept, as_text=True)

    def is_text(key: str) -> bool:
        try:
            other = _config(study, written, declared_as, swept | {key: numbers[key]})
        except CrosstrainError:
            return True
        return other.model_copy(update={"name": config.name}) != config

    named = numbers | {k: text for k, text in texts.items() if text != numbers[k] and is_text(k)}
    return config.model_copy(update={"name": sweeps.swept_name(declared_as, named), "swept": named})


def _parent(extends: Any, declared: dict[str, Any]) -> str:
    """YAML reads an experiment called `true` as a boolean."""
    names = declared if isinstance(extends, bool) else ()
    return next((name for name in names if name.title() == str(extends)), str(extends))


def _inherit(name: str, declared: dict[str, Any], children: tuple[str, ...]) -> Any:
    raw = declared[name]
    if not isinstance(raw, dict) or raw.get("extends") is None:
        return raw
    parent, place = _parent(raw["extends"], declared), f"experiments.{name}.extends"
    if parent not in declared:
        raise CrosstrainError(f'{place}: no experiment "{parent}"; {suggest(parent, declared)}')
    if parent in (*children, name):
        circle = " -> ".join((*children, name, parent))
        raise CrosstrainError(f"{place}: experiments extend each other in a cycle: {circle}")
    if len(children) > 100:
        raise CrosstrainError(f"{place}: a chain of extends has at most 100 links")
    inherited = _inherit(parent, declared, (*children, name))
    if isinstance(inherited, dict) and raw.keys() & {"batch_size", "batch_size_per_worker"}:
        inherited = {k: v for k, v in inherited.items() if not k.startswith("batch_size")}
    return _merge(inherited, {**raw, "extends": None})


def _merge(parent: Any, child: Any) -> Any:
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    merged = {**parent, **{key: _merge(parent.get(key), value) for key, value in child.items()}}
    return {key: value for key, value in merged.items() if value is not None}


def _with_values(raw: dict[str, Any], swept: dict[str, Any], name: str) -> dict[str, Any]:
    raw = copy.deepcopy(raw)
    for key, value in swept.items():
        place = f"experiments.{name}.sweep.{key}"
        if key.split(".")[0] in ("sweep", "extends"):
            raise CrosstrainError(f"{place}: this key cannot be swept")
        if not key.startswith(_OUTSIDE):
            sweeps.set_value(raw, key, value, place)
    return raw


def _with_first_values(raw: Any, name: str) -> Any:
    grids = as_list(raw.get("sweep")) if isinstance(raw, dict) else []
    if not grids or not isinstance(grids[0], dict):
        return raw
    grid = sorted(grids[0].items())
    first = {key: values[0] for key, values in grid if values and isinstance(values, list)}
    return _with_values(raw, first, name)


def _config(
    study: Study, written: Written, declared_as: str, swept: dict[str, Any]
) -> ExperimentConfig:
    name, raw = sweeps.swept_name(declared_as, swept), written["experiments"][declared_as]
    place = f"experiments.{name}"
    unswept = {key: value for key, value in raw.items() if key != "sweep"}
    experiment = validate(Experiment, _with_values(unswept, swept, declared_as), place)
    _check_reference(f"{place}.dataset", experiment.dataset, study.datasets)
    _check_reference(f"{place}.model", experiment.model, study.models)
    for framework in experiment.frameworks or ():
        _check_reference(f"{place}.frameworks", framework, [each.name for each in study.frameworks])

    dataset, model = study.datasets[experiment.dataset], study.models[experiment.model]
    if any(key.startswith(_OUTSIDE) for key in swept):
        raw_dataset = copy.deepcopy(written["datasets"][experiment.dataset])
        raw_model = copy.deepcopy(written["models"][experiment.model])
        for key, value in swept.items():
            section, _, inner = key.partition(".")
            key_place = f"experiments.{declared_as}.sweep.{key}"
            if section == "dataset" and inner:
                sweeps.set_value(raw_dataset, inner, value, key_place)
            elif section == "model" and inner:
                sweeps.set_layer_option(raw_model, inner, value, key_place)
                model = validate(Model, raw_model, f"{place}.model")
        dataset = validate(Dataset, raw_dataset, f"{place}.dataset")
    config = ExperimentConfig(
        name=name,
        declared_as=declared_as,
        swept=swept,
        experiment=experiment,
        dataset=_with_tokenizer(dataset, model, f"datasets.{experiment.dataset}.tokenizer"),
        model=_ending_in_an_import(model, experiment, place),
    )
    _check_objective(config)
    return config


def _with_tokenizer(dataset: Dataset, model: Model, place: str) -> Dataset:
    """A pretrained model brings its own, and a tokenizer of its repository takes its revision."""
    layer = model.layers[0].layer
    if not (dataset.has_tokens and isinstance(layer, HuggingFace)):
        return dataset
    if dataset.tokenizer != layer.model and (dataset.tokenizer or not layer.pretrained):
        return dataset
    is_revised = layer.hub_model and layer.revision not in (None, "main")
    name = f"{layer.model}@{layer.revision}" if is_revised else layer.model
    own = dataset.model_copy(update={"tokenizer": name})
    file = own.tokenizer_file
    if not dataset.tokenizer and file and file.parent.is_dir() and not file.exists():
        raise CrosstrainError(
            f"{place}: a pretrained model needs its own tokenizer, and {layer.model} has no "
            f"{file.name}; name a repository, a file, `characters` or `bytes`"
        )
    return own


def _ending_in_an_import(model: Model, experiment: Experiment, place: str) -> Model:
    """A loss is traced with the last layer, so a typed one is followed by an imported identity."""
    first, last = model.layers[0].layer, model.layers[-1].layer
    if not isinstance(first, Imported) and (
        len(experiment.input_fields) > 1 or isinstance(experiment.model_inputs, dict)
    ):
        raise CrosstrainError(f"{place}.model_inputs: typed layers take one field, by position")
    if isinstance(last, Imported) or not experiment.traced:
        return model
    calls = [each.call for each in experiment.traced if each.call]
    if len(calls) < len(experiment.traced):
        raise CrosstrainError(f"{place}: `output` needs a model that ends in an imported layer")
    imports = imported_layers(model).values()
    kinds = {each.importer for each in imports} or set().union(*map(frameworks_of, calls))
    if len(kinds) != 1 or not kinds <= _IDENTITIES.keys():
        raise CrosstrainError(
            f"{place}: typed layers leave the framework of {calls[0]} to its file, which must "
            "exist, and import one of torch, keras, paddle and jax"
        )
    options = {"call": _IDENTITIES[kind := kinds.pop()], "name": "loss"}
    for each in imports:
        options |= each.model_dump(include=set(WithEnvironment.model_fields))
    return Model(layers=(*model.layers, Entry.model_validate({kind: options})))


def _check_objective(config: ExperimentConfig) -> None:
    experiment, dataset, objective = config.experiment, config.dataset, config.objective
    if (objective == "language_model") != bool(dataset.text):
        raise CrosstrainError(
            f"{config.place}.objective: language_model and a `text` dataset go together; to "
            "classify texts, give a table with `columns: {text: NAME}`"
        )
    for name, suits, needed in (
        ("regression", dataset.source in ("npz", *TABLES), "targets from an npz or a table"),
        ("multi_label", dataset.source in TABLES, "labels from a table"),
        ("segmentation", dataset.masks, "masks from `{folder: ..., masks: ...}`"),
    ):
        if objective == name and not (suits or dataset.has_fields):
            raise CrosstrainError(
                f"{config.place}.objective: {name} reads its {needed}, or from a dataset's fields"
            )
    if dataset.masks and objective != "segmentation":
        raise CrosstrainError(f"{config.place}.objective: a dataset with masks needs segmentation")
    if objective not in ("regression", "multi_label") and len(dataset.columns.label or ()) > 1:
        raise CrosstrainError(
            f"datasets.{experiment.dataset}.columns.label: only a regression has several, and "
            "`objective: multi_label`"
        )
    for key in ("class_weights", "label_smoothing") if experiment.loss else ():
        if getattr(experiment, key):
            raise CrosstrainError(
                f"{config.place}.{key}: does not apply to your own loss; put it in that"
            )
    if experiment.target_accuracy and experiment.traced:
        raise CrosstrainError(
            f"{config.place}.target_accuracy: does not apply with your own loss or metrics"
        )
    refused = ["class_weights", "target_accuracy"] if objective != "classification" else []
    refused += ["label_smoothing"] if objective in ("regression", "multi_label") else []
    for key in refused:
        if getattr(experiment, key):
            raise CrosstrainError(f"{config.place}.{key}: does not apply to {objective}")


def _check_reference(place: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise CrosstrainError(f'{place}: "{name}" is not in this study; {suggest(name, known)}')


def _check_names(study: Study, names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.get(name.casefold())) is not None:
            raise CrosstrainError(
                f'experiments: "{other}" and "{name}" would share a folder on some systems; '
                "rename one"
            )
        seen[name.casefold()] = name
    known = [*(each.name for each in study.frameworks), *study.experiments, "original", *names]
    for name in study.display_names:
        _check_reference(f"display_names.{name}", name, known)
