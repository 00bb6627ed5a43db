"""Make a model of timm or Hugging Face from its name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from crosstrain import hub
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import Loading
from crosstrain.importers.torch import checkpoint, image_processor
from crosstrain.models.layers.imported import HuggingFace, Imported, Timm
from crosstrain.wording import listed


def load(layer: Imported, args: dict[str, Any], input_spec: InputSpec) -> tuple[Any, Loading]:
    if isinstance(layer, Timm):
        return _from_timm(layer, args, input_spec)
    assert isinstance(layer, HuggingFace)
    return _from_transformers(layer, args, input_spec)


def _from_timm(layer: Timm, args: dict[str, Any], input_spec: InputSpec) -> tuple[Any, Loading]:
    import timm

    name, args = layer.model.removeprefix("timm/"), {"num_classes": 0} | args
    if not timm.is_model(name):
        raise CrosstrainError(f'model: timm has no "{name}"; {suggest(name, timm.list_models())}')
    if not layer.hub_model:
        return timm.create_model(name, **args), Loading()
    file = {"file": str(hub.folder_of(layer.hub_model) / "model.safetensors")}
    with _missing_tensors() as missing:
        model = timm.create_model(name, True, pretrained_cfg_overlay=file, **args)
    config = model.pretrained_cfg
    _check_channels(args.get("in_chans", config["input_size"][0]), input_spec)
    heads = config.get("classifier") or ()
    # All of `head` is the head, though timm names only its last layer, `head.fc`.
    tops = {each.partition(".")[0] for each in ([heads] if isinstance(heads, str) else heads)}
    new = [each for each in missing if each.partition(".")[0] in tops | {"fc_norm"}]
    if lost := [each for each in missing if each not in new]:
        raise CrosstrainError(
            f"args: the checkpoint lacks {listed(lost)}, which would start at random, and only a "
            "new head may; leave out the argument that adds them, or set `pretrained: false`"
        )
    notes = (f"a new head starts at random: {listed(new)}",) if new else ()
    return model, Loading((config["mean"], config["std"]), notes)


@contextmanager
def _missing_tensors() -> Iterator[list[str]]:
    """timm loads loosely whenever the head changes, and only logs what was left out."""
    real, missing = torch.nn.Module.load_state_dict, list[str]()

    def load_state_dict(module: Any, *given: Any, **named: Any) -> Any:
        result = real(module, *given, **named)
        missing.extend(result.missing_keys)
        return result

    with patch.object(torch.nn.Module, "load_state_dict", load_state_dict):
        yield missing


def _from_transformers(
    layer: HuggingFace, args: dict[str, Any], input_spec: InputSpec
) -> tuple[Any, Loading]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = hub.folder_of(layer.hub_model) if layer.hub_model else Path(layer.model)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Setting the number of labels would lose their names.
    keeps_labels = layer.pretrained and layer.head == "classification"
    _configure(config, {k: v for k, v in args.items() if k != "num_labels" or not keeps_labels})
    _fit(config, input_spec)
    is_text = input_spec.dtype == "int" and len(input_spec.shape) == 1
    classified = "Sequence" if input_spec.vocabulary or is_text else "Image"
    heads = {"classification": f"For{classified}Classification", "language_model": "ForCausalLM"}
    kind = getattr(transformers, f"AutoModel{heads.get(layer.head, '')}")
    if not layer.pretrained:
        model, loading = kind.from_config(config, trust_remote_code=False), Loading()
    elif keeps_labels:
        outputs, classes = args["num_labels"], input_spec.classes
        model, loading = checkpoint.load_classifier(kind, folder, config, outputs, classes)
    else:
        model, loading = checkpoint.load(kind, folder, config)
    # A decoder's classifier, which is its `score`, finds a text's last token by the padding.
    if layer.pretrained or hasattr(model, "score"):
        _pad_with_its_own_id(model, input_spec)
    if layer.pretrained:
        loading = replace(loading, normalisation=image_processor.follow(model, folder, input_spec))
    return model, loading


def _configure(config: Any, args: dict[str, Any]) -> None:
    for key, value in args.items():
        if not hasattr(config, key):
            raise CrosstrainError(
                f'args: its config has no "{key}"; {suggest(key, config.to_dict())}'
            )
        setattr(config, key, _by_row(value) if key == "id2label" else value)
    config.use_cache = False


def _by_row(labels: Any) -> dict[int, str]:
    rows = labels if isinstance(labels, dict) else {}
    if not rows or set(map(str, rows)) != set(map(str, range(len(rows)))):
        raise CrosstrainError("args: id2label names each row from 0, as in {0: cat, 1: dog}")
    return {int(row): str(name) for row, name in rows.items()}


def _fit(config: Any, input_spec: InputSpec) -> None:
    if positions := getattr(config, "max_position_embeddings", None):
        input_spec.check_length(positions)
    if input_spec.vocabulary and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = input_spec.vocabulary.padding
    if channels := getattr(config, "num_channels", None):
        _check_channels(channels, input_spec)


def _check_channels(channels: int, input_spec: InputSpec) -> None:
    if len(input_spec.shape) == 3 and (input_spec.shape[0], channels) == (1, 3):
        raise CrosstrainError(
            "the model takes three channels, and the images are grey; set the dataset's "
            "`channels: 3`"
        )


def _pad_with_its_own_id(model: Any, input_spec: InputSpec) -> None:
    vocabulary, own = input_spec.vocabulary, getattr(model.config, "pad_token_id", None)
    if not vocabulary or vocabulary.padding in (None, own) or own is None:
        return
    if not 0 <= own < model.get_input_embeddings().num_embeddings:
        # Some configs say -1 for none.
        model.config.pad_token_id = vocabulary.padding
        return

    def pad(_model: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        ids, mask = (
            given[0] if given else named["input_ids"],
            named.get("attention_mask", *given[-1:]),
        )
        padded = ids * mask + (1 - mask) * own
        return ((padded, *given[1:]), named) if given else ((), named | {"input_ids": padded})

    model.register_forward_pre_hook(pad, with_kwargs=True)
