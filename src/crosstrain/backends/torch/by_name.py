"""Make a model of timm or Hugging Face from its name."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.graph.graph import Normalisation
from crosstrain.importing.intake import Intake
from crosstrain.models.layers.imported import HuggingFace, Imported, Timm


class Loaded(NamedTuple):
    model: Any
    normalisation: Normalisation | None = None


def load(layer: Imported, args: dict[str, Any], intake: Intake) -> Loaded:
    if isinstance(layer, Timm):
        return _from_timm(layer, args)
    assert isinstance(layer, HuggingFace)
    return _from_transformers(layer, args, intake)


def _from_timm(layer: Timm, args: dict[str, Any]) -> Loaded:
    import timm

    name = layer.model.removeprefix("timm/")
    if not timm.is_model(name):
        raise CrosstrainError(f'model: timm has no "{name}"; {suggest(name, timm.list_models())}')
    if not layer.hub_model:
        return Loaded(timm.create_model(name, **{"num_classes": 0} | args))
    file = {"file": str(layer.hub_model.folder / "model.safetensors")}
    model = timm.create_model(name, True, pretrained_cfg_overlay=file, **{"num_classes": 0} | args)
    return Loaded(model, (model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))


def _from_transformers(layer: HuggingFace, args: dict[str, Any], intake: Intake) -> Loaded:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = layer.hub_model.folder if layer.hub_model else Path(layer.model)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for key, value in args.items():
        if not hasattr(config, key):
            raise CrosstrainError(
                f'args: its config has no "{key}"; {suggest(key, config.to_dict())}'
            )
        setattr(config, key, value)
    config.use_cache = False
    if positions := getattr(config, "max_position_embeddings", None):
        intake.check_length(positions)
    if intake.vocabulary and getattr(config, "pad_token_id", 0) is None:
        # A classifier that reads the last token finds it by this.
        config.pad_token_id = intake.vocabulary.padding
    classified = "Sequence" if intake.vocabulary else "Image"
    heads = {
        "classification": f"For{classified}Classification",
        "language_model": "ForCausalLM",
    }
    kind = getattr(transformers, f"AutoModel{heads.get(layer.head, '')}")
    has_head = layer.head == "classification"
    if not layer.pretrained:
        return Loaded(kind.from_config(config, trust_remote_code=False))
    normalisation = None
    if (file := folder / "preprocessor_config.json").exists():
        said = json.loads(file.read_bytes())
        if said.get("do_normalize", True) and "image_mean" in said:
            normalisation = tuple(said["image_mean"]), tuple(said["image_std"])
    safely = {"trust_remote_code": False, "use_safetensors": True}
    model = kind.from_pretrained(folder, config=config, ignore_mismatched_sizes=has_head, **safely)
    return Loaded(model, normalisation)
