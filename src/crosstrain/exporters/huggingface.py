"""A folder for `from_pretrained`: a transformers model, with its tokenizer or image processor."""

import importlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from crosstrain import events
from crosstrain.data.prepared import TOKENIZER
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import TOKEN_TYPES
from crosstrain.results.records import Manifest, Vocabulary
from crosstrain.training.transforms import Preprocessing

# The model's environment has another version of it than crosstrain's own, with other types.
tokenizers: Any = importlib.import_module("tokenizers")
_PROBLEMS = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_NEAREST, _BILINEAR = 0, 2
_SAMPLE = "The Cat's 12 naïve owls,  and a cod."


def check_model(model: Any) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not isinstance(model, transformers.PreTrainedModel):
        raise CrosstrainError(
            f"--format huggingface: the model is a {type(model).__name__}, which is not a "
            "transformers model; use --original for its weights"
        )


def save(model: Any, labels: Sequence[str], objective: str | None, folder: Path) -> None:
    if labels:
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {name: row for row, name in enumerate(labels)}
        is_lone = objective == "classification" and len(labels) == 1
        if objective in _PROBLEMS and not is_lone:
            model.config.problem_type = _PROBLEMS[objective]
    model.save_pretrained(folder)
    # A cache is turned off to trace a model, and generation is slow without it.
    for file in filter(Path.exists, (folder / "config.json", folder / "generation_config.json")):
        settings = json.loads(file.read_bytes())
        settings.pop("use_cache", None)
        file.write_text(json.dumps(settings, indent=2) + "\n")


def load(model: Any, folder: Path, keeps_hooks: bool) -> Any:
    """The `huggingface` layer's hooks do the work of a processor, a tokenizer and `id2label`."""
    try:
        loaded = type(model).from_pretrained(folder, use_safetensors=True)
    except Exception as error:  # The library's errors share no base but this one.
        raise CrosstrainError(f"from_pretrained cannot load the model again: {error}") from None
    for kind in ("hooks", "pre_hooks", "pre_hooks_with_kwargs") if keeps_hooks else ():
        getattr(loaded, f"_forward_{kind}").update(getattr(model, f"_forward_{kind}"))
    return loaded


def save_tokenizer(model: Any, vocabulary: Vocabulary, source: Path, folder: Path) -> None:
    """`source` has the run's tokenizer.json, if it has one, and any settings that came with it."""
    is_file = vocabulary.kind == "file"
    plain = (
        tokenizers.Tokenizer.from_file(str(source / TOKENIZER)) if is_file else _built(vocabulary)
    )
    plain.no_padding()
    plain.no_truncation()
    sample = vocabulary.characters or _SAMPLE
    texts = (sample, sample) if vocabulary.is_paired else (sample,)
    names = ["input_ids", *([TOKEN_TYPES] if vocabulary.has_types else []), "attention_mask"]
    # A decoder's classifier finds a text's last token by its own padding.
    own = getattr(model.config, "pad_token_id", None) if hasattr(model, "score") else None
    padding = vocabulary.padding if own is None or own < 0 else own

    def generic() -> Any:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, model_input_names=names)

    def of_its_class() -> Any:
        return _own(transformers.AutoTokenizer, source)

    wanted = plain.encode(*texts).ids
    # A tokenizer's class may rebuild it in its own way.
    for make in (of_its_class, generic) if len(list(source.iterdir())) > 1 else (generic,):
        if (tokenizer := make()) is None or tokenizer(*texts)["input_ids"] != wanted:
            continue
        if padding is not None and tokenizer.pad_token_id != padding:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
        tokenizer.save_pretrained(folder)
        saved = _own(transformers.AutoTokenizer, folder)
        if saved is not None and saved(*texts)["input_ids"] == wanted:
            return
    raise CrosstrainError("transformers would tokenize texts otherwise than the run did")


def _built(vocabulary: Vocabulary) -> Any:
    """Make `characters` or `bytes`, whose last token joins the texts of a pair."""
    tokens = list(vocabulary.characters or (f"<0x{byte:02X}>" for byte in range(256)))
    ids, decoders = {token: n for n, token in enumerate(tokens)}, tokenizers.decoders
    # A character that the run never saw is an error, since this unknown token has no id.
    model = tokenizers.models.BPE(ids, [], unk_token="<unk>", byte_fallback=True)
    built = tokenizers.Tokenizer(model)
    built.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if vocabulary.is_paired:
        built.post_processor = tokenizers.processors.TemplateProcessing(
            "$A", "$A joint $B", [("joint", len(tokens) - 1)]
        )
    return built


def save_image_processor(
    manifest: Manifest, how: Preprocessing, fit: str, source: Path | str, folder: Path
) -> None:
    """Write the model's own processor if it prepares images as the run did, or one that does."""
    height, width = how.options.size or manifest.shape[:2]
    channels = manifest.shape[2]
    settings: dict[str, Any] = {
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
        "size": {"height": height, "width": width},
        "resample": _NEAREST if how.options.size and how.options.resize == "nearest" else _BILINEAR,
        "do_center_crop": False,
        "rescale_factor": 1 / 255,
        "image_mean": np.resize(how.mean, channels).tolist(),
        "image_std": np.resize(how.std, channels).tolist(),
        "do_convert_rgb": channels == 3,
    }
    if fit == "crop" and height == width:
        cut = {"size": {"shortest_edge": height}, "crop_size": settings["size"]}
        settings |= cut | {"do_center_crop": True}
    elif fit != "stretch":
        events.warn(f"the image processor stretches images, so {fit} them first, as the run did")
    ramp = np.linspace(0, 255, manifest.shape[1])[:, None] * np.linspace(1, 0.5, channels)
    image = np.broadcast_to(ramp, manifest.shape).astype(np.uint8)
    wanted = how(image[None]).transpose(0, 3, 1, 2)
    makers: list[Callable[[], Any]] = [
        lambda: _own(transformers.AutoImageProcessor, source) if fit == "stretch" else None,
        lambda: _own(transformers.AutoImageProcessor, source, **settings),
        lambda: transformers.BitImageProcessor(**settings),
    ]
    for processor in filter(None, (make() for make in makers)):
        try:
            found = processor(image, input_data_format="channels_last")["pixel_values"][0]
        except (ValueError, RuntimeError):
            continue
        # Resizing rounds, and may smooth, which moves a pixel by a level or two.
        is_sized = found.shape == wanted.shape[1:]
        if is_sized and np.abs(np.asarray(found) - wanted).mean() * min(how.std) < 2 / 255:
            processor.save_pretrained(folder)
            return
    events.warn("no image processor prepares images as this run did, so none is written")


def copy_preprocessors(source: Path | str, folder: Path) -> bool:
    """Write the tokenizer and the image processor that a model came with, and say if it had any."""
    tokenizer = _own(transformers.AutoTokenizer, source)
    # Without its files, a tokenizer's class makes one of special tokens alone.
    is_real = tokenizer is not None and len(tokenizer) > 1 + len(tokenizer.all_special_tokens)
    found = [tokenizer] if is_real else []
    found += filter(None, [_own(transformers.AutoImageProcessor, source)])
    for each in found:
        each.save_pretrained(folder)
    return bool(found)


def _own(kind: Any, source: Path | str, **settings: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **settings) if source else None
    except Exception:  # The library's errors share no base but this one.
        return None
