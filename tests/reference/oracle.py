"""Compute a trace's answers in plain PyTorch and float64, from docs/study.md alone.

It shares no code with crosstrain, so that the two cannot share a mistake.
"""

import argparse
import itertools
import json
import math
import sys
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.nn import functional

# Both sides are float64, but the tensors are stored in float32.
LOSS_TOLERANCE, TENSOR_TOLERANCE = 1e-9, 1e-6
EXPERIMENT_KEYS = {
    *("dataset", "model", "weights", "input", "optimizer", "batch_size", "epochs", "shuffle"),
    *("label_smoothing", "class_weights", "freeze", "micro_batches"),
    *("augment", "ema", "keep", "patience"),
}


# Layers. Each takes the layer, its input and its options, so an unknown option is an error.


def pad(x, window, stride, padding, value=0.0):
    sides = []
    for length in (x.shape[3], x.shape[2]):
        if padding == "same":
            total = max((math.ceil(length / stride) - 1) * stride + window - length, 0)
            sides += [total // 2, total - total // 2]
        else:
            sides += [0, 0] if padding == "valid" else [padding, padding]
    return functional.pad(x, sides, value=value)


def conv(layer, x, filters, kernel, stride=1, padding="valid", groups=1, bias=True):
    groups = x.shape[1] if groups == "depthwise" else groups
    weight, offset = layer["weight"], layer["bias"] if bias else None
    assert weight.shape == (filters, x.shape[1] // groups, kernel, kernel)
    return functional.conv2d(pad(x, kernel, stride, padding), weight, offset, stride, groups=groups)


def dense(layer, x, units, bias=True):
    assert units in ("classes", len(layer["weight"]))
    return functional.linear(x, layer["weight"], layer["bias"] if bias else None)


def max_pool(layer, x, size, stride=None, padding="valid"):
    stride = stride or size
    return functional.max_pool2d(pad(x, size, stride, padding, -math.inf), size, stride)


def avg_pool(layer, x, size, stride=None, padding="valid"):
    def pooled(values):
        return functional.avg_pool2d(pad(values, size, stride or size, padding), size, stride)

    # The divisor is the share of each window that is not padding.
    return pooled(x) / pooled(torch.ones_like(x))


def batch_norm(layer, x, momentum=0.9, epsilon=1e-5):
    # PyTorch's own batch norm stores the unbiased variance, so it is not used.
    mean, variance = layer["running_mean"], layer["running_var"]
    if layer.learning:
        variance, mean = torch.var_mean(x, dim=(0, *range(2, x.ndim)), correction=0)
        layer["running_mean"].lerp_(mean.detach(), 1 - momentum)
        layer["running_var"].lerp_(variance.detach(), 1 - momentum)
    shape = (-1, *[1] * (x.ndim - 2))
    normalised = (x - mean.view(shape)) / (variance.view(shape) + epsilon).sqrt()
    return normalised * layer["weight"].view(shape) + layer["bias"].view(shape)


def residual(layer, x, layers, shortcut=()):
    return layer.model.forward(layers, x) + layer.model.forward(shortcut, x)


LAYERS = {
    "conv": conv,
    "dense": dense,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "batch_norm": batch_norm,
    "residual": residual,
    "relu": lambda layer, x: functional.relu(x),
    "relu6": lambda layer, x: functional.relu6(x),
    "global_avg_pool": lambda layer, x: x.mean(dim=(2, 3)),
    "flatten": lambda layer, x: x.flatten(1),
}


# Optimizers.


def decayed(tensors, weight_decay_on):
    vectors = [each for each in tensors if each.ndim < 2 and weight_decay_on == "matrices"]
    others = [each for each in tensors if not any(each is vector for vector in vectors)]
    return [{"params": others}, {"params": vectors, "weight_decay": 0}]


def sgd(tensors, lr, momentum=0, weight_decay=0, weight_decay_on="all", nesterov=False):
    groups = decayed(tensors, weight_decay_on)
    return torch.optim.SGD(groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)


def adam(tensors, lr, beta1=0.9, beta2=0.999, epsilon=1e-8):
    return torch.optim.Adam(tensors, lr, (beta1, beta2), epsilon)


def adamw(tensors, lr, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0, weight_decay_on="all"):
    return torch.optim.AdamW(
        decayed(tensors, weight_decay_on), lr, (beta1, beta2), epsilon, weight_decay
    )


def rmsprop(tensors, lr, rho=0.9, momentum=0, epsilon=1e-8, weight_decay=0, weight_decay_on="all"):
    groups = decayed(tensors, weight_decay_on)
    return torch.optim.RMSprop(groups, lr, rho, epsilon, weight_decay, momentum)


OPTIMIZERS = {"sgd": sgd, "adam": adam, "adamw": adamw, "rmsprop": rmsprop}


# Schedules. Each gives the factor of the learning rate.


@dataclass(frozen=True)
class Clock:
    step: int
    steps_per_epoch: int
    epochs: int

    def in_steps(self, duration):
        return duration["epochs"] * self.steps_per_epoch if isinstance(duration, dict) else duration


def exponential(clock, steps, rate, staircase=False):
    exponent = clock.step / clock.in_steps(steps)
    return rate ** (math.floor(exponent) if staircase else exponent)


def stepwise(clock, at, rate):
    return rate ** sum(clock.in_steps(duration) <= clock.step for duration in at)


def linear(clock, steps=None, floor=0):
    progress = min(clock.step / clock.in_steps(steps or {"epochs": clock.epochs}), 1)
    return floor + (1 - floor) * (1 - progress)


def cosine(clock, steps=None, floor=0):
    return floor + (1 - floor) * (1 - math.cos(math.pi * linear(clock, steps))) / 2


SCHEDULES = {
    None: lambda clock: 1,
    "exponential": exponential,
    "step": stepwise,
    "cosine": cosine,
    "linear": linear,
}


def rate_factor(clock, name=None, warmup=None, **options):
    ramp = min(1, (clock.step + 1) / clock.in_steps(warmup)) if warmup else 1
    return ramp * SCHEDULES[name](clock, **options)


# The model and its training.


@dataclass
class Layer:
    model: "Model"
    kind: str
    path: tuple[str, ...]
    """The names of the blocks around it, and then its own."""
    l2: float
    options: dict

    def __getitem__(self, role):
        return self.model.tensors[f"{self.path[-1]}.{role}"]

    def matches(self, glob):
        return any(fnmatchcase(name, glob) for name in self.path)

    @property
    def frozen(self):
        return any(map(self.matches, self.model.freeze))

    @property
    def learning(self):
        return self.model.training and not self.frozen

    @property
    def parameters(self):
        names = (f"{self.path[-1]}.{role}" for role in ("weight", "bias"))
        return [self.model.tensors[name] for name in names if name in self.model.tensors]


class Model:
    def __init__(self, entries, tensors, freeze):
        self.tensors, self.freeze, self.training = tensors, freeze, False
        self.all_layers, self._unnamed = [], Counter()
        self._top = self._parse(entries, ())

    def _parse(self, entries, around):
        layers = []
        for entry in entries:
            ((kind, options),) = ({entry: {}} if isinstance(entry, str) else entry).items()
            options = dict(options or {})
            name = options.pop("name", None)
            if name is None:
                self._unnamed[kind] += 1
                name = f"{kind}{self._unnamed[kind]}"
            path = (*around, name)
            for branch in ("layers", "shortcut"):
                if branch in options:
                    options[branch] = self._parse(options[branch], path)
            layers.append(Layer(self, kind, path, options.pop("l2", 0), options))
        self.all_layers += layers
        return layers

    def forward(self, layers, x):
        for layer in layers:
            x = LAYERS[layer.kind](layer, x, **layer.options)
        return x

    def logits(self, x, training):
        self.training = training
        return self.forward(self._top, x)

    def penalty(self):
        return sum(each.l2 * each["weight"].square().sum() for each in self.all_layers if each.l2)


class Group:
    """One optimizer, with its schedule and the tensors that it moves."""

    def __init__(self, tensors, name, lr, schedule=None, **options):
        self._lr, self._schedule = lr, schedule or {}
        self._optimizer = OPTIMIZERS[name]([t.requires_grad_() for t in tensors], lr, **options)

    def update(self, clock):
        for group in self._optimizer.param_groups:
            group["lr"] = self._lr * rate_factor(clock, **self._schedule)
        self._optimizer.step()
        self._optimizer.zero_grad()


def make_groups(model, groups=None, clip_norm=None, **default):
    settings = [*(groups or {}).items(), ("*", default)]
    members = [[] for _ in settings]
    for layer in model.all_layers:
        if not layer.frozen:
            first = next(i for i, (glob, _) in enumerate(settings) if layer.matches(glob))
            members[first] += layer.parameters
    pairs = zip(members, settings, strict=True)
    return [Group(tensors, **options) for tensors, (_, options) in pairs if tensors]


def read_split(file, split, mean=0, std=1):
    with np.load(file) as arrays:
        pixels, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
    pixels = pixels.reshape(*pixels.shape[:3], -1).astype(np.float64)
    images = (pixels / 255 - np.asarray(mean)) / np.asarray(std)
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels).long().flatten()


def sample_weights(labels, class_weights):
    if class_weights is None:
        return torch.ones(len(labels), dtype=torch.float64)
    assert class_weights == "balanced"
    counts = labels.bincount().double()
    return len(labels) / (len(counts) * counts[labels])


def augmented(images, draws, resized_crop=None, mixup=None):
    """Return the images, and each one's share in its mixture with the one before it."""
    if resized_crop:
        parts = (
            image[None, :, top : top + height, left : left + width]
            for image, (top, left, height, width) in zip(images, draws["boxes"], strict=True)
        )
        size = images.shape[2:]
        images = torch.cat([functional.interpolate(x, size, mode="bilinear") for x in parts])
    share = draws["share"] if mixup else 1
    return share * images + (1 - share) * images.roll(1, 0), share


def backpropagate(model, images, share, labels, weights, smoothing, parts):
    """Leave one batch's gradients on the tensors, and return its loss."""
    starts = sorted({math.ceil(len(labels) * part / parts) for part in range(parts + 1)})
    runs = [images[start:stop] for start, stop in itertools.pairwise(starts)]
    logits = torch.cat([model.logits(run, training=True) for run in runs])

    def mean_loss(labels, weights):
        each = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return (weights * each).mean()

    partners = mean_loss(labels.roll(1), weights.roll(1))
    loss = share * mean_loss(labels, weights) + (1 - share) * partners + model.penalty()
    loss.backward()
    return loss.item()


def clip(tensors, limit):
    """PyTorch's own adds 1e-6 to the norm, so it is not used."""
    gradients = [each.grad for each in tensors if each.grad is not None]
    norm = torch.cat([each.flatten() for each in gradients]).norm()
    for each in gradients:
        each.mul_(min(1, limit / norm))


def solve(folder):
    """Return the contents of `expected.json` and of `final.safetensors`."""
    study = yaml.safe_load((folder / "study.yaml").read_text())
    (experiment,) = study["experiments"].values()
    if unknown := experiment.keys() - EXPERIMENT_KEYS:
        sys.exit(f"{folder}: the oracle does not implement {', '.join(sorted(unknown))}")
    if experiment.get("shuffle", True):
        sys.exit(f"{folder}: the oracle draws nothing at random; set shuffle: false")

    data = folder / study["datasets"][experiment["dataset"]]["npz"]
    images, labels = read_split(data, "train", **experiment.get("input", {}))
    columns = (images, labels, sample_weights(labels, experiment.get("class_weights")))
    batches = list(zip(*(each.split(experiment["batch_size"]) for each in columns), strict=True))
    tensors = {name: t.double() for name, t in load_file(folder / experiment["weights"]).items()}
    layers = study["models"][experiment["model"]]["layers"]
    model = Model(layers, tensors, experiment.get("freeze", ()))
    groups = make_groups(model, **experiment["optimizer"])

    augment = experiment.get("augment", {})
    draws = json.loads((folder / "draws.json").read_text()) if augment else None
    decay = experiment.get("ema", 0)
    scored = {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def score(weights, split):
        images, labels = read_split(data, split, **experiment.get("input", {}))
        logits = Model(layers, weights, ()).logits(images, training=False)
        accuracy = (logits.argmax(1) == labels).double().mean().item()
        return functional.cross_entropy(logits, labels).item(), accuracy

    losses, epochs, expected = [], [], {}
    how = experiment.get("label_smoothing", 0), experiment.get("micro_batches", 1)
    for epoch in range(1, experiment["epochs"] + 1):
        for images, *targets in batches:
            step = len(losses)
            images, share = augmented(images, draws and draws[step], **augment)
            losses.append(backpropagate(model, images, share, *targets, *how))
            clip(tensors.values(), experiment["optimizer"].get("clip_norm", math.inf))
            for group in groups:
                group.update(Clock(step, len(batches), experiment["epochs"]))
            scored = {n: decay * scored[n] + (1 - decay) * t.detach() for n, t in tensors.items()}
        if experiment.keys() & {"keep", "patience"}:
            epochs.append((score(scored, "val")[1], scored))
            best = 1 + int(np.argmax([accuracy for accuracy, _ in epochs]))
            if epoch - best == experiment.get("patience"):
                break
    if experiment.get("keep") == "best":
        expected, scored = {"kept_epoch": best}, epochs[best - 1][1]

    loss, accuracy = score(scored, "test")
    expected = {"step_losses": losses, "test_loss": loss, "accuracy": accuracy} | expected
    return expected, {name: t.float().contiguous() for name, t in scored.items()}


def reproduces(folder, expected, final):
    """Print the largest differences from the folder's own answers, and judge them."""
    theirs = json.loads((folder / "expected.json").read_text())
    tensors = load_file(folder / "final.safetensors")
    losses = [np.array([*each["step_losses"], each["test_loss"]]) for each in (expected, theirs)]
    loss = np.abs(losses[0] / losses[1] - 1).max()
    tensor = np.max([(final[name] - tensors[name]).abs().max().item() for name in final | tensors])
    accuracy = abs(expected["accuracy"] - theirs["accuracy"])
    agrees = loss <= LOSS_TOLERANCE and tensor <= TENSOR_TOLERANCE and accuracy < 1e-12
    print(
        f"{folder.name}: {'reproduced' if agrees else 'DIFFERS'}; losses {loss:.1e} (relative), "
        f"tensors {tensor:.1e}, accuracy {accuracy:.1e}"
    )
    return agrees


def main():
    traces = sorted(study.parent for study in Path(__file__).parent.glob("*/study.yaml"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="default: every trace")
    parser.add_argument("--write", action="store_true", help="write the answers, not check them")
    arguments = parser.parse_args()
    if not arguments.write:
        folders = arguments.folders or traces
        differing = [folder for folder in folders if not reproduces(folder, *solve(folder))]
        sys.exit(1 if differing else 0)
    if not arguments.folders:
        parser.error("--write replaces a trace's answers, so name its folder")
    for folder in arguments.folders:
        expected, final = solve(folder)
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        save_file(final, folder / "final.safetensors")


if __name__ == "__main__":
    main()
