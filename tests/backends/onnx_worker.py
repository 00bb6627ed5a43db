"""ONNX's side of test_onnx.py: export each operation on each type, and compare it with NumPy."""

import json
from pathlib import Path

import numpy as np
from conformance_cases import CASES, Case

from crosstrain.exporters import onnx
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, Input

TYPES = {"float": np.float32, "int": np.int64, "int32": np.int32, "uint8": np.uint8, "bool": bool}
NAMES = {np.dtype(kind): name for name, kind in TYPES.items()} | {np.dtype(float): "float"}
OF_TRAINING = ("dropout", "batch_norm_training", "cross_entropy")
WRAPPING = [
    "negative",
    "add",
    "subtract",
    "matmul",
    "linear",
    "bias_add",
    "segment_sum",
    "scatter_add",
    "cumsum",
    "sum_of_squares",
]
LARGE = np.array([2**61 + 1, -(2**61) - 1, 2**31 + 5, -(2**31) - 5, 2**32, 7, -7, 0])
OTHER = np.array([3, 3, -4, 2**33 + 1, 2**31 - 1, -2, 2**32 + 2**31, 5])
EXACT = [
    *(
        Case(op, [LARGE, OTHER], getattr(np, op))
        for op in ("remainder", "add", "subtract", "maximum", "equal", "less", "less_equal")
    ),
    *(Case(op, [LARGE], getattr(np, op)) for op in ("abs", "sign", "negative")),
    Case("relu", [LARGE], lambda x: x.clip(0)),
    Case("relu6", [LARGE], lambda x: x.clip(0, 6)),
    Case("max", [np.stack([LARGE, OTHER])], lambda x: x.max(0), {"axes": (0,)}),
    Case("max", [np.stack([LARGE, OTHER])], lambda x: x.max(1), {"axes": (1,)}),
    Case("sum", [np.stack([LARGE // 2**10, OTHER])], lambda x: x.sum(0), {"axes": (0,)}),
    Case("argmax", [np.stack([LARGE, OTHER])], lambda x: x.argmax(0), {"axis": 0}),
    Case("power", [np.array([2**20 + 1, -3])], lambda x: x**3, {"exponent": 3.0}),
    Case("remainder", [np.array([5.5, -5.5, 5.5, 4]), np.array([2.0, 2, -2, -2])], np.remainder),
]


def exported(case, inputs):
    """The first input is the model's, so that ONNX Runtime must have a kernel for it."""
    builder, first = Builder(), inputs[0] if inputs else np.zeros(1, np.float32)
    names = [builder.declare(Input(INPUTS, first.shape, NAMES[first.dtype], "features"))]
    names += [builder.constant(x.tolist(), NAMES[x.dtype]) for x in inputs[1:]]
    made = builder.node(case.op, *names[: len(inputs)], **case.attributes)
    made = made if isinstance(made, str) else made[0]
    is_whole = builder.types[made].dtype == "int" and all(x.dtype != float for x in case.inputs)
    result = made if is_whole else builder.cast(made, dtype="float")
    graph = builder.finish({"result": result, "same": builder.identity(names[0])})
    onnx.save(graph, {}, Path("model.onnx"))
    return onnx.load_and_run(Path("model.onnx"), first)[0], builder.types[made].dtype


def check(case, dtype):
    def converted(x):
        if x.dtype != np.float64:
            return x
        whole = np.abs(x).round() % 4 + 1
        return (x if dtype == "float" else whole % 2 if dtype == "bool" else whole).astype(
            TYPES[dtype]
        )

    inputs = list(map(converted, case.inputs))
    found, declared = exported(case, inputs)
    with np.errstate(all="ignore"):
        expected = case.expected(
            *(x * 1.0 if y.dtype == float else x for x, y in zip(inputs, case.inputs, strict=True))
        )
    expected = np.asarray(expected[0] if isinstance(expected, list) else expected)
    if found.dtype == np.int64:
        np.testing.assert_array_equal(found, expected)
        return
    if case.op == "pad":
        expected = expected if declared == "float" else np.trunc(expected)
    if declared in ("uint8", "bool") and case.op in WRAPPING:
        expected = expected.astype(np.int64).astype(TYPES[declared])
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


failures, checked = [], set()
for case in (*CASES, *EXACT):
    is_whole = all(x.dtype != float for x in case.inputs)
    for dtype in () if case.op in OF_TRAINING else ["float"] if is_whole else TYPES:
        checked.add(case.op)
        try:
            check(case, dtype)
        except Exception as error:
            failures.append(f"{case.op} of {dtype}: {str(error)[:400]}")
Path("outcome.json").write_text(json.dumps({"failures": failures, "checked": sorted(checked)}))
