"""The user's own loss and metrics as a study describes them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from crosstrain.models.calls import Arguments, Call
from crosstrain.models.layers.imported import OutputKey
from crosstrain.sections import Globs, Section

# The columns of the result tables, and the keys that stand beside a metric in the JSON files.
_COLUMNS = """
    loss l2_loss samples step steps epoch epochs lr seconds input_wait_s warmup samples_per_s split
    experiment framework backend seed status dataset model hardware device workers threads preset
    precision batch_size parameters marks test_loss rank source name scope first second speed
    speed_ratio basis outcome difference disagreement base standing contest seeds by_seed notes runs
    diverged rounds original stock processor time throughput operations scaling run diverged_at
    trainable_parameters skipped_images kept_epoch stopped_early confusion per_class_accuracy
    per_label points pixels tokens_per_s peak_memory_mb peak_device_memory_mb step_median_ms
    step_p95_ms gflop_per_s time_to_target_s latency_ms inference_samples_per_s energy_j
    gpu_energy_j
"""


class Loss(Section):
    call: Call | None = None
    """FILE.py:NAME or module:NAME, which is called as f(outputs, *targets)."""
    args: Arguments = {}
    """Keyword arguments: of a class when it is made, or of a function at each call."""
    targets: Globs | None = None
    """The fields that it is given after the outputs. Defaults to the label."""
    output: OutputKey | None = None
    """The index or key at which the model returns it, in place of `call`."""

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        return {"call": raw} if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.call is None) == (self.output is None):
            raise ValueError("give call or output, as in `call: model.py:loss` or `output: 1`")
        if self.output is not None and (self.args or self.targets):
            raise ValueError(
                "args and targets go with call; a model that returns its loss takes its targets "
                "in `model_inputs`"
            )
        return self


class OwnMetric(Loss):
    better: Literal["higher", "lower"]


def _is_free(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise ValueError("a metric's name becomes a column: use up to 40 letters, digits and _")
    if name in _COLUMNS.split() or name.startswith(("val_", "train_", "wall_")):
        raise ValueError(
            f'the results already use "{name}" for a column; choose another name, such as my_{name}'
        )
    return name


MetricName = Annotated[str, AfterValidator(_is_free)]
