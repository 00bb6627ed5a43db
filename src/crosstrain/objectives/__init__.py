"""What a model is trained for. An objective owns its targets, its loss and its metrics."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crosstrain.objectives.objective import Objective
    from crosstrain.results.records import Manifest
    from crosstrain.study.experiments import Experiment


def objective_of(experiment: "Experiment", manifest: "Manifest") -> "Objective":
    # Imported late, so that `metrics` can be read without loading NumPy.
    from crosstrain.objectives.own import Own

    if not experiment.traced:
        return _built_in(experiment, manifest)
    base = _built_in(experiment, manifest) if experiment.objective or not experiment.loss else None
    tokens = manifest.vocabulary.size if manifest.vocabulary else 0
    label = manifest.fields.get(manifest.roles.get("labels", ""))
    names = manifest.classes or manifest.targets or (label.classes if label else ())
    return Own(experiment, base, len(names) or tokens)


def _built_in(experiment: "Experiment", manifest: "Manifest") -> "Objective":
    from crosstrain.objectives import segmentation
    from crosstrain.objectives.classification import Classification
    from crosstrain.objectives.language_model import LanguageModel
    from crosstrain.objectives.multi_label import MultiLabel
    from crosstrain.objectives.regression import Regression

    if manifest.objective == "segmentation":
        return segmentation.objective_of(experiment, manifest)
    if manifest.objective == "multi_label":
        return MultiLabel(len(manifest.classes))
    smoothing = experiment.label_smoothing
    if manifest.objective == "classification":
        counts = manifest.class_counts.get("train") if experiment.class_weights else None
        target, mixes = experiment.target_accuracy, bool(experiment.augment.mixup)
        return Classification(len(manifest.classes), smoothing, counts, target, mixes)
    if manifest.objective == "regression":
        return Regression(len(manifest.targets))
    assert manifest.vocabulary
    return LanguageModel(manifest.vocabulary.size, manifest.shape[0], smoothing)
