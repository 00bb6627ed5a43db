"""What a model is trained for. An objective owns its targets, its loss and its metrics."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crosstrain.objectives.objective import Objective
    from crosstrain.results.records import Manifest
    from crosstrain.study.experiments import Experiment


def objective_of(experiment: "Experiment", manifest: "Manifest") -> "Objective":
    # Imported late, so that `metrics` can be read without loading NumPy.
    from crosstrain.objectives.classification import Classification
    from crosstrain.objectives.language_model import LanguageModel
    from crosstrain.objectives.regression import Regression

    smoothing = experiment.label_smoothing
    if manifest.objective == "classification":
        counts = manifest.class_counts.get("train") if experiment.class_weights else None
        return Classification(len(manifest.classes), smoothing, counts, experiment.target_accuracy)
    if manifest.objective == "regression":
        return Regression(len(manifest.targets))
    assert manifest.vocabulary
    return LanguageModel(manifest.vocabulary.size, manifest.shape[0], smoothing)
