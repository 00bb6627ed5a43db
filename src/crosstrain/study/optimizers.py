"""Optimizers and learning-rate schedules as a study describes them."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, field_validator

from crosstrain.sections import (
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    ShareBelowOne,
    expecting,
)


class Epochs(Section):
    epochs: NonNegative


def _more_than_zero(duration: int | Epochs) -> int | Epochs:
    if (duration.epochs if isinstance(duration, Epochs) else duration) == 0:
        raise ValueError("must be more than zero")
    return duration


Duration = Annotated[Natural | Epochs, expecting("a number of steps or {epochs: N}", Epochs)]
Interval = Annotated[Duration, AfterValidator(_more_than_zero)]


class WarmedUp(Section):
    warmup: Duration = 0
    """A further factor min(1, (step + 1) / warmup)."""


class Exponential(WarmedUp):
    name: Literal["exponential"]
    steps: Interval
    rate: NonNegative
    staircase: bool = False


class Step(WarmedUp):
    name: Literal["step"]
    at: tuple[Duration, ...]
    rate: NonNegative


class Decaying(WarmedUp):
    steps: Interval | None = None
    """Defaults to the whole run."""
    floor: Share = 0.0
    """The factor falls from 1 to this."""


class Cosine(Decaying):
    name: Literal["cosine"]


class Linear(Decaying):
    name: Literal["linear"]


RateSchedule = Annotated[Exponential | Step | Cosine | Linear, Field(discriminator="name")]
DecayedTensors = Literal["all", "matrices"]


class Scheduled(Section):
    lr: NonNegative
    schedule: RateSchedule | None = None
    clip_norm: Positive | None = None
    """Scale all gradients, of every group, so that their joint L2 norm is at most this."""
    groups: dict[str, "Optimizer"] = {}
    """Layer globs, each with an optimizer that inherits nothing. The first match wins."""

    @field_validator("groups")
    @classmethod
    def _is_flat(cls, groups: dict[str, "Optimizer"]) -> dict[str, "Optimizer"]:
        if any(optimizer.groups for optimizer in groups.values()):
            raise ValueError("a group's optimizer cannot have groups of its own")
        if any(optimizer.clip_norm for optimizer in groups.values()):
            raise ValueError("clip_norm is one norm over all groups, so set it beside `groups`")
        return groups


class Sgd(Scheduled):
    name: Literal["sgd"]
    momentum: NonNegative = 0.0
    nesterov: bool = False
    weight_decay: NonNegative = 0.0
    weight_decay_on: DecayedTensors = "all"
    """`matrices` leaves out the tensors of one dimension, such as biases and norms' scales."""


class WithMoments(Scheduled):
    beta1: ShareBelowOne = 0.9
    beta2: ShareBelowOne = 0.999
    epsilon: Positive = 1e-8

    @property
    def decay(self) -> float:
        return getattr(self, "weight_decay", 0.0)


class Adam(WithMoments):
    name: Literal["adam"]


class AdamW(WithMoments):
    name: Literal["adamw"]
    weight_decay: NonNegative = 0.0
    weight_decay_on: DecayedTensors = "all"
    """`matrices` leaves out the tensors of one dimension, such as biases and norms' scales."""


class Rmsprop(Scheduled):
    name: Literal["rmsprop"]
    rho: ShareBelowOne = 0.9
    """The decay of the mean of squared gradients, which PyTorch calls `alpha`."""
    momentum: NonNegative = 0.0
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    weight_decay_on: DecayedTensors = "all"
    """`matrices` leaves out the tensors of one dimension, such as biases and norms' scales."""
    nesterov: ClassVar[bool] = False


Optimizer = Annotated[Sgd | Adam | AdamW | Rmsprop, Field(discriminator="name")]
