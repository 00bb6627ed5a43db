"""Compare the outputs of a plain run of B with those of A."""

from collections.abc import Sequence

import numpy as np

from crosstrain.diff.arrays import relative_error
from crosstrain.diff.following import pair_outputs
from crosstrain.diff.model import Model
from crosstrain.diff.record import RecordFile
from crosstrain.diff.tolerance import precision_of


def excess_error(
    model: Model,
    record: RecordFile,
    weights: str,
    batch: Sequence[np.ndarray],
    is_random: bool,
    rounding: float,
) -> float | None:
    """Give an error that rounding does not explain. `rounding` is that of all layers together."""

    def outputs() -> list[np.ndarray]:
        return [y.copy() for y in model.predict(batch, is_random)]

    expected, found = record.arrays(f"{weights}-outputs"), outputs()
    if len(found) != len(expected):
        return 1.0
    precision = precision_of(model.dtype, record.contents.side.dtype)
    errors = {number: each[2] for number, each in pair_outputs(expected, found, True).items()}
    if all(each <= precision.jitter for each in errors.values()):
        return None
    noise = dict.fromkeys(errors, 0.0)
    for sign in (1, -1):
        with model.jittered(sign * precision.jitter):
            for number, y in enumerate(outputs()):
                noise[number] = max(noise[number], relative_error(y, found[number]))
    limits = {number: precision.tolerance(4 * each + rounding) for number, each in noise.items()}
    return next((error for number, error in errors.items() if not error <= limits[number]), None)
