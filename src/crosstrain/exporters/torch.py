"""An exported program: model.pt2."""

from pathlib import Path

import numpy as np
import torch

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.graph.graph import INPUTS


def save(network: GraphNetwork, outputs: list[str], folder: Path) -> None:
    program, source = network.evaluation(*outputs), network.graph.inputs[INPUTS]

    class Served(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for number, variable in enumerate(network.state.values()):
                self.register_buffer(f"tensor{number}", variable)

        def forward(self, inputs: Value) -> dict[str, Value]:
            state = dict(zip(network.state, self.buffers(), strict=True))
            return program(state, [{INPUTS: inputs}])[0][0]

    # With one example it would take the batch's size to be fixed.
    examples = torch.from_numpy(np.zeros((2, *source.shape[1:]), network.ops.dtype(source.dtype)))
    batch = {INPUTS: {0: torch.export.Dim.DYNAMIC}}
    folder.mkdir(parents=True, exist_ok=True)
    exported = torch.export.export(Served(), (examples,), dynamic_shapes=batch)
    for node in exported.graph.nodes:
        # These name this machine's files.
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, folder / "model.pt2")


def load_and_run(folder: Path, outputs: list[str], examples: np.ndarray) -> np.ndarray:
    served = torch.export.load(folder / "model.pt2").module()
    return served(torch.from_numpy(examples))[outputs[0]].numpy()
