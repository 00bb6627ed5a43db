"""The statements with which train.py calls the model and computes the loss."""

from crosstrain.port.recipe.fields import Fields, transposed
from crosstrain.port.recipe.recipe import Recipe

_LABELS = "batch['labels']"
_BINARY = {
    "torch": "F.binary_cross_entropy_with_logits(logits, {0})",
    "paddle": "F.binary_cross_entropy_with_logits(logits, {0})",
    "keras": "ops.mean(ops.binary_crossentropy({0}, logits, from_logits=True))",
    "flax": "optax.sigmoid_binary_cross_entropy(logits, {0}).mean()",
}
_SQUARED = {
    "torch": "F.mse_loss(predicted, {0})",
    "paddle": "F.mse_loss(predicted, {0})",
    "keras": "ops.mean(ops.square(predicted - {0}))",
    "flax": "optax.squared_error(predicted, {0}).mean()",
}
_TRANSPOSE = {
    "torch": "{0}.permute{1}",
    "paddle": "{0}.transpose({1})",
    "keras": "ops.transpose({0}, {1})",
    "flax": "{0}.transpose{1}",
}
_CLASSES_SECOND = {"segmentation": (0, 3, 1, 2), "language_model": (0, 2, 1)}


class Losses:
    def __init__(self, recipe: Recipe, fields: Fields) -> None:
        self._recipe, self._fields, self._summary = recipe, fields, recipe.summary
        self._target, self.is_own = recipe.summary.target, bool(recipe.experiment.loss)
        self.is_imported = self.is_own and recipe.summary.loss_output is None
        """Whether the loss comes from loss.py."""
        self.output = "predicted" if recipe.objective == "regression" else "logits"
        # PyTorch's cross-entropy wants the classes on the second axis.
        self._order = (
            _CLASSES_SECOND.get(recipe.objective or "") if self._target == "torch" else None
        )
        self.class_axis = 1 if self._order else -1

    @property
    def is_cross_entropy(self) -> bool:
        return not self.is_own and self._recipe.objective not in ("regression", "multi_label")

    @property
    def is_smoothed(self) -> bool:
        return self.is_cross_entropy and bool(self._recipe.experiment.label_smoothing)

    @property
    def needs_function(self) -> bool:
        """Whether the script defines a `cross_entropy` that gives each term."""
        recipe = self._recipe
        is_weighted = (
            recipe.weighs_classes or recipe.weighs_pixels or recipe.experiment.augment.mixup
        )
        # Keras and Optax smooth only one-hot labels.
        is_long = self.is_smoothed and self._target in ("keras", "flax")
        return self.is_cross_entropy and bool(is_weighted or is_long)

    @property
    def scores_output(self) -> bool:
        """Whether evaluation computes more than the loss."""
        recipe = self._recipe
        if recipe.objective == "multi_label":
            return recipe.chooses_epoch and recipe.lead == "map"
        return recipe.objective not in (None, "regression")

    def statements(self, *, training: bool) -> list[str]:
        """Set `loss`. As in a run, only the training loss is smoothed, weighted and penalised."""
        summary, lines = self._summary, []
        arguments = ", ".join(self._fields.arguments)
        if self._target == "keras":
            listed = f"[{arguments}]" if len(summary.arguments) > 1 else arguments
            arguments = f"{listed}, training={training}"
        outputs = [f"model({arguments})"]
        if self.is_own or summary.outputs != (None,):
            lines.append(f"outputs = {outputs[0]}")
            outputs = ["outputs" if k is None else f"outputs[{k!r}]" for k in summary.outputs]
        if not self.is_own or (self.scores_output and not training):
            lines.append(f"{self.output} = {self._arranged(outputs[summary.main_output])}")
        if summary.loss_output is not None:
            return [*lines, f"loss = {outputs[summary.loss_output]}"]
        if self.is_own:
            given = ", ".join(taken := outputs + self._fields.targets)
            is_listed = self._target == "keras" and len(taken) > 1
            return [*lines, f"loss = criterion({f'[{given}]' if is_listed else given})"]
        if self.is_cross_entropy:
            return lines + self._cross_entropy(training=training)
        forms = _SQUARED if self._recipe.objective == "regression" else _BINARY
        return [*lines, f"loss = {forms[self._target].format(_LABELS)}"]

    def _arranged(self, output: str) -> str:
        """Put the model's main output in the layout of the labels."""
        shape = self._recipe.run.graph.out_shape
        if not shape:
            return f"{output}[:, None]"
        unchanged = tuple(range(len(shape) + 1))
        given = self._summary.output_axes or unchanged
        axes = tuple(given.index(axis) for axis in self._order or unchanged)
        return _TRANSPOSE[self._target].format(output, axes) if transposed(axes) else output

    def _cross_entropy(self, *, training: bool) -> list[str]:
        recipe, is_smoothed = self._recipe, training and self.is_smoothed
        if not self.needs_function:
            return [f"loss = {self._plain_cross_entropy(is_smoothed=is_smoothed)}"]
        smoothing = ", LABEL_SMOOTHING" if is_smoothed else ""
        losses = f"cross_entropy(logits, {_LABELS}{smoothing})"
        if recipe.weighs_pixels:
            total = "ops.sum({})" if self._target == "keras" else "{}.sum()"
            count = total.format("batch['labelled']")
            least = (
                f"ops.maximum({count}, 1)" if self._target == "keras" else f"{count}.clip(min=1)"
            )
            lines = [f"losses = {losses} * batch['labelled']"]
            return [*lines, f"loss = {total.format('losses')} / {least}"]
        is_mixed = training and recipe.experiment.augment.mixup
        if not (is_mixed or (training and recipe.weighs_classes)):
            return [f"loss = {self._mean(losses)}"]
        lines = [f"losses = {losses} * batch['weights']"]
        if is_mixed:
            lines.append(f"others = cross_entropy(logits, batch['partners']{smoothing})")
            lines.append("losses = losses + others * batch['partner_weights']")
        return [*lines, f"loss = {self._mean('losses')}"]

    def _plain_cross_entropy(self, *, is_smoothed: bool) -> str:
        if self._target == "keras":
            return self._mean(
                f"ops.sparse_categorical_crossentropy({_LABELS}, logits, from_logits=True)"
            )
        if self._target == "flax":
            return self._mean(f"optax.softmax_cross_entropy_with_integer_labels(logits, {_LABELS})")
        smoothing = ", label_smoothing=LABEL_SMOOTHING" if is_smoothed else ""
        return f"F.cross_entropy(logits, {_LABELS}{smoothing})"

    def _mean(self, values: str) -> str:
        return f"ops.mean({values})" if self._target == "keras" else f"{values}.mean()"
