"""Augmentation as a study describes it."""

from typing import Annotated

from pydantic import AfterValidator, Field

from crosstrain.sections import Natural, NonNegative, Positive, Section, expecting


def _ascending(areas: tuple[float, float]) -> tuple[float, float]:
    if areas[0] > areas[1]:
        raise ValueError("the least area comes first, as in [0.08, 1]")
    return areas


_Area = Annotated[Positive, Field(le=1)]
Areas = Annotated[
    tuple[_Area, _Area],
    expecting("the least and the most of an image's area, above 0 and up to 1, as in [0.08, 1]"),
    AfterValidator(_ascending),
]


class Augment(Section):
    flip: bool = False
    """Mirror left to right at random."""
    crop: Natural = 0
    """Pad with this many black pixels and crop at random."""
    resized_crop: Areas | None = None
    """Enlarge a random part, whose share of the image's area is in this range."""
    mixup: NonNegative = 0.0
    """Mix pairs of examples, with weights from a Beta(α, α) distribution. This is α."""

    @property
    def moves_pixels(self) -> bool:
        return bool(self.flip or self.crop or self.resized_crop)
