"""Tell the user where train.py departs from the run."""

from crosstrain.port.recipe.optimizers import Optimizers
from crosstrain.port.recipe.recipe import Recipe


def notes_on(recipe: Recipe, optimizers: Optimizers) -> list[str]:
    experiment, notes = recipe.experiment, []
    if not recipe.run.prepared_data:
        notes.append("the run's prepared data was not found, so train.py needs `--data FOLDER`")
    if recipe.is_random:
        notes.append(
            "train.py uses its framework's own random draws inside the model, as for dropout, so "
            "its losses differ from the run's"
        )
    if experiment.resume_from:
        notes.append(
            "resume_from: train.py starts at step 0 with a new optimizer, so its losses differ "
            "from the run's"
        )
    if experiment.distribute.workers != 1 or experiment.distribute.strategy != "all_reduce":
        notes.append("distribute: train.py trains on whole batches in one process")
    if experiment.precision != "float32":
        notes.append(f"precision: train.py trains in float32, not in {experiment.precision}")
    if experiment.cache_features:
        notes.append("cache_features: train.py runs the frozen layers again at every step")
    if recipe.micro_batches < experiment.micro_batches:
        notes.append(
            "micro_batches: train.py takes each batch whole, which gives the same result but "
            "needs more memory"
        )
    elif recipe.micro_batches > 1 and experiment.loss:
        notes.append(
            "micro_batches: train.py weights each part's loss by its number of examples, which "
            "differs from the run unless the loss is a mean over examples"
        )
    if experiment.metrics:
        notes.append("metrics: your own are not ported, so train.py does not report them")
    if recipe.chooses_epoch and recipe.lead == "loss" and experiment.traced:
        lead = recipe.run.objective.lead
        if lead.name != "loss":
            key = "keep" if experiment.keep == "best" else "patience"
            notes.append(f"{key}: train.py compares epochs by validation loss, not by {lead.title}")
    notes += (
        f"optimizer: {name} joins tensors of different groups, and train.py trains all of it with "
        "the first one's optimizer"
        for name in optimizers.straddling
    )
    return notes
