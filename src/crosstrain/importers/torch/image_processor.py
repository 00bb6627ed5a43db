"""Give a Hugging Face model the images that its own image processor would.

The processors have dozens of settings, whose defaults differ from class to class. So the real one
is run on test images, and what it does to them is measured.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Normalisation
from crosstrain.importers.input_spec import InputSpec

FILE = "preprocessor_config.json"
_SIDE = 16
_UNSIZED = {"do_resize": False, "do_center_crop": False}
_UNSCALED = {"do_rescale": False, "do_normalize": False}


def follow(model: Any, folder: Path, input_spec: InputSpec) -> Normalisation | None:
    """Make the model resize its images, and return how they are to be scaled."""
    if input_spec.vocabulary or not (folder / FILE).exists():
        return None
    settings = json.loads((folder / FILE).read_bytes())
    stated = _stated(settings)
    if not input_spec.takes_default_pixels:
        return stated
    processor, channels = _processor(folder), input_spec.shape[0]
    lengths = [len(each) for each in stated or () if len(each) > 1]
    normalisation = _scaling(processor, lengths[0] if lengths else channels, stated)
    # Images that have the model's size were prepared for it.
    own_size = np.resize(getattr(model.config, "image_size", None) or 0, 2).tolist()
    is_sized = input_spec.has_chosen_size or list(input_spec.shape[1:]) == own_size
    resizes = not is_sized and settings.keys() & {"size", "crop_size"}
    if resizes and (matrices := _resizing(processor, input_spec.shape)):
        _resize_first(model, *matrices, normalisation or ((0.0,), (1.0,)))
    return normalisation


def _stated(settings: dict[str, Any]) -> Normalisation | None:
    mean, std = settings.get("image_mean"), settings.get("image_std")
    if not settings.get("do_normalize", True) or mean is None or std is None:
        return None
    return tuple(np.ravel(mean).tolist()), tuple(np.ravel(std).tolist())


def _refusal(cause: str) -> CrosstrainError:
    return CrosstrainError(
        f"{FILE} cannot be followed, since {cause}; say how images reach the model with the "
        "experiment's `input: {mean: ..., std: ..., size: ...}`"
    )


@cache
def _processor(folder: Path) -> Any:
    import transformers

    try:
        return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The library's errors share no base but this one.
        raise _refusal(f"transformers cannot load it ({str(error).partition('. ')[0]})") from None


def _processed(processor: Any, image: np.ndarray, **options: bool) -> np.ndarray:
    how = {"input_data_format": "channels_first", "return_tensors": "pt"} | options
    try:
        found = processor(torch.from_numpy(image), **how)["pixel_values"]
    except Exception as error:
        raise _refusal(f"it fails on an image ({error})") from None
    if found.ndim != 4 or found.shape[:2] != (1, len(image)):
        raise _refusal(f"it makes the shape {list(found.shape[1:])} of one image")
    return found[0].double().numpy()


def _scaling(processor: Any, channels: int, stated: Normalisation | None) -> Normalisation | None:
    def response(colour: np.ndarray) -> np.ndarray:
        image = np.tile(colour.astype(np.uint8)[:, None, None], (1, _SIDE, _SIDE))
        return _processed(processor, image, **_UNSIZED)[:, 0, 0]

    black = response(np.zeros(channels))
    gains = np.array([response(255 * each) - black for each in np.eye(channels)])
    order = np.abs(gains).argmax(0)
    gain = gains[order, np.arange(channels)]
    colour = np.linspace(40, 200, channels).round()
    is_linear = np.allclose(response(colour), black + gain * colour[order] / 255, 1e-4, 1e-4)
    if not (is_linear and len(set(order)) == channels and (gain > 0).all()):
        raise _refusal("it does more to a pixel than scale its channels")
    mean, std = (each[order.argsort()] for each in (-black / gain, 1 / gain))
    if (order != np.arange(channels)).any():
        return _rounded(mean), _rounded(std), tuple(order.tolist())
    # The file's own numbers are exact, and a measurement is not.
    for exact in (stated, None):
        own = exact or ((0.0,), (1.0,))
        if np.allclose(mean, own[0], 1e-5, 1e-6) and np.allclose(std, own[1], 1e-5, 0):
            return exact
    return _rounded(mean), _rounded(std)


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{each + 0.0:.7g}") for each in values)


@cache
def _resizing(processor: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """Resizing and cropping are a matrix for each axis. None stands for no change of size."""

    def response(image: np.ndarray) -> np.ndarray:
        return _processed(processor, np.broadcast_to(image, shape).copy(), **_UNSCALED)[0]

    white = response(np.ones(shape[1:]))
    if white.shape == shape[1:]:
        return None
    rows = np.array([response(line[:, None])[:, 0] for line in np.eye(shape[1])]).T
    columns = np.array([response(line)[0] for line in np.eye(shape[2])])
    trial = np.random.default_rng(0).random(shape[1:])
    if not np.allclose(white, 1, 0, 1e-4):
        raise _refusal("it pads an image")
    if not np.allclose(response(trial), rows @ trial @ columns, 0, 1e-4):
        raise _refusal("it does more to an image than resize and crop it")
    return rows.round(7) + 0.0, columns.round(7) + 0.0


def _resize_first(
    model: Any, rows: np.ndarray, columns: np.ndarray, normalisation: Normalisation
) -> None:
    mean, std = (np.array(each).reshape(-1, 1, 1) for each in normalisation[:2])
    order = list(normalisation[2]) if len(normalisation) == 3 else slice(None)
    black, white = (((level - mean) / std)[order] for level in (0, 1))
    overshoots = min(rows.min(), columns.min()) < 0

    def resize(_model: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *others = inputs
        across, down, low, high = (
            torch.tensor(each, dtype=torch.float32).to(x)
            for each in (columns, rows.T, black, white)
        )
        for matrix in (across, down):
            x = x @ matrix
            # The processor resizes bytes, which cut off a bicubic filter's overshoot.
            x = (x.maximum(low).minimum(high) if overshoots else x).transpose(2, 3)
        return x, *others

    model.register_forward_pre_hook(resize)
