"""Train a language model's own PyTorch code in a plain loop, in float64, on a text's characters.

It is given a study as JSON, and a folder for expected.json and final.safetensors.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from oracle import Clock, Group, clip
from safetensors.torch import save_file
from torch.nn import functional

study, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
(dataset,), (experiment,) = study["datasets"].values(), study["experiments"].values()
((layer,),) = (each["layers"] for each in study["models"].values())

text, context = Path(dataset["text"]).read_text(encoding="utf-8"), dataset["context"]
alphabet = sorted(set(text))
ids, tested = torch.tensor(list(map(alphabet.index, text))), round(0.2 * len(text))
train, test = (part.unfold(0, context + 1, context) for part in (ids[:-tested], ids[-tested:]))

file, name = layer["torch"]["call"].rsplit(":", 1)
args = {k: len(alphabet) if v == "classes" else v for k, v in layer["torch"]["args"].items()}
torch.manual_seed(study["seeds"][0])
model = runpy.run_path(file)[name](**args).double()

options = dict(experiment["optimizer"])
limit = options.pop("clip_norm")
group, batches = Group(list(model.parameters()), **options), train.split(experiment["batch_size"])


def loss_of(windows):
    return functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])


losses, norms = [], []
for step, batch in enumerate(batches * experiment["epochs"]):
    (loss := loss_of(batch)).backward()
    losses.append(loss.item())
    norms.append(torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item())
    clip(model.parameters(), limit)
    group.update(Clock(step, len(batches), experiment["epochs"]))

expected = {
    "step_losses": losses,
    "clipped_steps": sum(norm > limit for norm in norms),
    "test_loss": loss_of(test).item(),
    "accuracy": (model(test[:, :-1]).argmax(2) == test[:, 1:]).double().mean().item(),
}
(folder / "expected.json").write_text(json.dumps(expected))
final = {f"backbone.{name}": each.detach().float() for name, each in model.named_parameters()}
save_file(final, folder / "final.safetensors")
