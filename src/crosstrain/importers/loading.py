"""What loading a pretrained model found out about it."""

from dataclasses import dataclass, field

from crosstrain.graph.graph import Normalisation


@dataclass(frozen=True)
class Loading:
    normalisation: Normalisation | None = None
    """How the model expects its images to be scaled."""
    notes: tuple[str, ...] = ()
    """What the user must be told. A model is loaded many times, so only the import says them."""
    labels: tuple[str, ...] = ()
    """The names of the head's rows, where those are not the dataset's classes in their order."""
    must_train: dict[str, str] = field(default_factory=dict)
    """Tensors that replace trained ones, each with the reason. Untrained, they score nothing."""
