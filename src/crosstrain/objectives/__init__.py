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

    if manifest.objective == "classification":
        return Classification.of(experiment, manifest)
    if manifest.objective == "regression":
        return Regression(manifest.targets)
    return LanguageModel.of(experiment, manifest)
