"""Notice when preparing throws away most of what images hold."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from crosstrain.errors import CrosstrainError

_NARROW_BITS = 14
"""Cameras and scanners store up to this many bits in 16-bit files."""
_AS_ARRAYS = "to keep all of it, save the images as N×H×W×C arrays in an `npz`"


class PixelLoss(Enum):
    PAGES = f"only the first of several pages (channels or slices) is read; {_AS_ARRAYS}"
    BAND = f"a fourth band is left out; {_AS_ARRAYS}"
    TRANSPARENCY = (
        "the last band is taken as transparency, and changes most pixels of the others; if it is a "
        f"measurement such as infrared, {_AS_ARRAYS}"
    )
    BLANK = "all is blank once laid over the background; set `background` to the other one"
    CROP = "`fit: crop` cuts off more than half; `fit: pad` or `fit: stretch` keeps it all"
    CLIPPED = "most values are outside `pixel_range`, and become 0 or 255; widen it"


@dataclass
class PixelStats:
    images: int = 0
    counts: Counter[PixelLoss] = field(default_factory=Counter)
    highest: int = 0
    """The largest value in 16-bit images that were scaled from their whole range."""
    any_stored_grey: bool = False
    any_colour: bool = False

    def add(self, other: "PixelStats") -> None:
        self.images += other.images
        self.counts += other.counts
        self.highest = max(self.highest, other.highest)
        self.any_stored_grey |= other.any_stored_grey
        self.any_colour |= other.any_colour

    def warnings(self, trains: bool) -> Iterator[str]:
        """Report losses in over a tenth of the images, since a few odd ones are to be expected.

        Images that a model `trains` on are refused where next to nothing is left of them.
        """
        found = dict.fromkeys(dimness(self.highest), True)
        for loss in PixelLoss:
            if self.counts[loss] > self.images / 10:
                text = f"in {self.counts[loss]:,} of {self.images:,} images, {loss.value}"
                found[text] = loss is PixelLoss.BLANK
        for text, is_ruinous in found.items():
            if is_ruinous and trains:
                raise CrosstrainError(text)
            yield text


def dimness(highest: int) -> Iterator[str]:
    if 0 < highest.bit_length() <= _NARROW_BITS:
        yield (
            f"the 16-bit values only reach {highest:,} of 65,535, so the images become nearly "
            f"black; set `pixel_range: [0, {2 ** highest.bit_length() - 1}]` to keep their contrast"
        )
