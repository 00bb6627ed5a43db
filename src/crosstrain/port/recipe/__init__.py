"""Write a run's recipe as `train.py`: a plain training loop in a port's framework."""

import os
from pathlib import Path

import jinja2

from crosstrain.errors import CrosstrainError
from crosstrain.inference.trained import TrainedModel
from crosstrain.port.recipe.fields import Fields
from crosstrain.port.recipe.losses import Losses
from crosstrain.port.recipe.notes import notes_on
from crosstrain.port.recipe.optimizers import Optimizers
from crosstrain.port.recipe.recipe import Recipe
from crosstrain.port.summary import START, Summary


def check_recipe(run: TrainedModel) -> None:
    if not run.graph.trainable:
        experiment = run.config.experiment
        key = f"{run.config.place}.freeze" if experiment.freeze else f"models.{experiment.model}"
        raise CrosstrainError(
            f"{key}: the model has no trainable tensor, so there is no training loop to write; "
            "port a run that trains at least one layer"
        )


def train_script(run: TrainedModel, summary: Summary, folder: Path) -> tuple[str, list[str]]:
    """Return the unformatted text of `folder`'s train.py, and notes for the user."""
    check_recipe(run)
    recipe = Recipe(run, summary)
    fields, optimizers, data = Fields(recipe), Optimizers(recipe), run.prepared_data
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["repr"] = repr
    text = templates.get_template(f"{summary.target}.py.jinja").render(
        recipe=recipe,
        experiment=recipe.experiment,
        augment=recipe.experiment.augment,
        fields=fields,
        losses=Losses(recipe, fields),
        optimizers=optimizers,
        data=data and os.path.relpath(data.resolve(), folder.resolve()),
        start=START,
    )
    return text, notes_on(recipe, optimizers)
