"""An exported program: model.pt2."""

from pathlib import Path

import numpy as np
import torch

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.exporters.signature import Names, with_parameters


def save(network: GraphNetwork, inputs: Names, outputs: list[str], folder: Path) -> None:
    program = network.evaluation(*outputs)

    class Served(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for number, variable in enumerate(network.state.values()):
                self.register_buffer(f"tensor{number}", variable)

        def forward(self, *xs: Value) -> dict[str, Value]:
            state = dict(zip(network.state, self.buffers(), strict=True))
            return program(state, [dict(zip(inputs, xs, strict=True))])[0][0]

    with_parameters(Served.forward, ["self", *inputs.values()])
    # With one example it would take the batch's size to be fixed.
    examples = tuple(
        torch.from_numpy(np.zeros((2, *each.shape[1:]), network.ops.dtype(each.dtype)))
        for each in map(network.graph.inputs.__getitem__, inputs)
    )
    batch = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    folder.mkdir(parents=True, exist_ok=True)
    exported = torch.export.export(Served(), examples, dynamic_shapes=batch)
    for node in exported.graph.nodes:
        # These name this machine's files.
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, folder / "model.pt2")


def load_and_run(folder: Path, outputs: list[str], *examples: np.ndarray) -> list[np.ndarray]:
    results = torch.export.load(folder / "model.pt2").module()(*map(torch.from_numpy, examples))
    return [results[name].numpy() for name in outputs]
