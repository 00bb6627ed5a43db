"""What a model is trained for. An objective owns its targets, its loss and its metrics."""

from crosstrain.objectives.classification import Classification
from crosstrain.objectives.objective import Objective
from crosstrain.results.records import Manifest
from crosstrain.study.experiments import Experiment


def objective_of(experiment: Experiment, manifest: Manifest) -> Objective:
    return Classification.of(experiment, manifest)
