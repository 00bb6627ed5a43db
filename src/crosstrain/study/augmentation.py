"""Augmentation as a study describes it."""

from crosstrain.sections import Natural, Section


class Augment(Section):
    flip: bool = False
    """Mirror left to right at random."""
    crop: Natural = 0
    """Pad with this many black pixels and crop at random."""
