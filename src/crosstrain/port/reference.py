"""Write a port's test, and the source's results that it is held to."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from crosstrain.port.printing.snippets import module_text
from crosstrain.port.source.source import Shapes, Source
from crosstrain.port.starts import Tensor
from crosstrain.port.summary import REFERENCE, TEST
from crosstrain.port.syntax import literal, text_of
from crosstrain.port.targets.target import Target
from crosstrain.port.translation import Translation, is_random

OTHER_SIZES = "test_other_sizes_give_the_outputs_of_the_source"
_GRADIENT_VALUES, _LEAST_TOLERANCE, _ROUNDINGS = 256, 1e-4, 30
_HEADING = """Hold model.py to the stored results of its source. Run it with pytest, or with python.

The source ran in float64 where it could. The tolerances allow for float32, in which an activation
that is close to zero may fall on the other side, and move the gradients before it.
"""
_MAIN = """
if __name__ == "__main__":
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            print(name, "passed")
"""


def write_test(
    folder: Path,
    source: Source,
    sizes: Sequence[Shapes],
    translation: Translation,
    tensors: Mapping[str, Tensor],
    target: Target,
) -> None:
    program, arrays, tests, roundings = translation.program, dict[str, np.ndarray](), [], [0.0]
    draws = {training: is_random(program, training) for training in (False, True)}

    def add(case: str, shapes: Shapes, count: int, training: bool, backward: bool) -> None:
        results = source.results(shapes, count, training, backward)
        orders = translation.output_orders.get(training) or translation.output_orders[None]
        parts = {
            "input": zip(results.inputs, translation.input_orders, strict=True),
            "output": zip(results.outputs, orders, strict=True),
            "cotangent": zip(results.cotangents, orders, strict=False),
        }
        for part, pairs in parts.items():
            arrays.update(
                (f"{case}/{part}/{n}", x.transpose(e) if e else x) for n, (x, e) in enumerate(pairs)
            )
        for name, tensor in tensors.items():
            own = [each for each in tensor.stored.sources if each in results.gradients]
            if tensor.trainable and own:
                zeros = {
                    k: np.zeros_like(source.weights[k])
                    for k in tensor.stored.sources
                    if k not in own
                }
                gradient = np.ravel(tensor.stored.compute(zeros | dict(results.gradients), True))
                places = np.linspace(0, gradient.size - 1, min(gradient.size, _GRADIENT_VALUES))
                arrays[f"{case}/gradient/{name}"] = gradient[places.astype(int)]
        roundings.append(0.0 if draws[training] else results.rounding)

    # The gradients through a small batch's statistics are too sensitive to compare in float32.
    has_statistics = any(op["momentum"] is not None for op in program.named("batch_norm"))
    learns_in_training = not (draws[True] or has_statistics)
    add("evaluation", source.shapes, 2, False, not (learns_in_training or draws[False]))
    what = (
        "shapes" if draws[False] else "outputs" if learns_in_training else "outputs_and_gradients"
    )
    tests.append((f"test_evaluation_gives_the_{what}_of_the_source", "check('evaluation')"))
    if not draws[True]:
        add("training", source.shapes, 3, True, learns_in_training)
        what = "outputs_and_gradients" if learns_in_training else "outputs"
        tests.append(
            (f"test_training_gives_the_{what}_of_the_source", "check('training', training=True)")
        )
    for number, shapes in enumerate(sizes):
        add(f"size{number}", shapes, 1 + (number == 1), False, False)
    if sizes:
        tests.append((OTHER_SIZES, f"for n in range({len(sizes)}):\n        check(f'size{{n}}')"))
    tolerance = (
        math.inf
        if draws[False]
        else float(f"{max(_LEAST_TOLERANCE, _ROUNDINGS * max(roundings)):.1g}")
    )
    parts = [f"OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = {text_of(literal(tolerance))}, 0.02"]
    parts += (f"def {name}() -> None:\n    {body}" for name, body in tests)
    text = module_text(_HEADING, [*parts, _MAIN], target, "checks")
    (folder / TEST).write_text(text, encoding="utf-8")
    save(arrays, folder / REFERENCE)


def save(arrays: Mapping[str, np.ndarray], file: Path) -> None:
    narrow = {
        k: np.array(x, np.float32 if x.dtype.kind == "f" else None, order="C")
        for k, x in arrays.items()
    }
    save_file(narrow, file)
