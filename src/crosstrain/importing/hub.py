"""Fetch a model from the Hugging Face hub, and hold it to a commit and its files' checksums."""

from pathlib import Path
from typing import Any

from crosstrain import events
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.files import describe_download, remove, sha256_of
from crosstrain.locks import hold, locked
from crosstrain.models.hub_model import HubModel
from crosstrain.results.records import HubPin

_PIN = "pin.json"
# Neither code nor a pickle is ever fetched.
_CONFIGS = ["config.json", "preprocessor_config.json"]
_FILES = {
    "config": _CONFIGS,
    "weights": [*_CONFIGS, "model*.safetensors*"],
    "tokenizer": ["tokenizer.json"],
}


def fetch(model: HubModel, pin: HubPin | None) -> None:
    """With `pin`, it fetches what an earlier import read, wherever the revision has moved."""
    hold(model.folder)
    with locked(model.folder):
        if not model.folder.exists():
            _download(model, pin)


def pin_of(model: HubModel) -> HubPin:
    hold(model.folder)
    pin = HubPin.read(model.folder / _PIN)
    if _checksums(model, model.folder) != pin.files:
        raise CrosstrainError(
            f"{model.folder}: its files have changed; delete it to fetch it again"
        )
    return pin


def _download(model: HubModel, pin: HubPin | None) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    # A fixed name, so that an interrupted download goes on where it stopped.
    scratch = model.folder.with_suffix(".download")
    repository = pin.repository if pin else _repository(model)
    patterns = _FILES[model.part]
    try:
        address = hf_hub_url(repository, patterns[0], revision=model.revision)
        commit = pin.commit if pin else str(get_hf_file_metadata(address).commit_hash)
        files: dict[str, Any] = {
            "revision": commit,
            "allow_patterns": patterns,
            "local_dir": scratch,
        }
        listed = snapshot_download(repository, dry_run=True, **files)
        events.note(describe_download(sum(f.file_size for f in listed if f.will_download), scratch))
        snapshot_download(repository, **files)
    except CrosstrainError:
        raise
    except Exception as error:  # The client's errors share no base but this one.
        said = str(error).strip().partition("\n")[0]
        raise CrosstrainError(
            f"cannot fetch {repository} ({type(error).__name__}: {said})"
        ) from None
    found = HubPin(repository=repository, commit=commit, files=_checksums(model, scratch))
    if pin and found.files != pin.files:
        remove(scratch)
        raise CrosstrainError(
            f"{repository}: its files at {commit} are not those that were imported"
        )
    if model.part == "weights" and not any(name.endswith(".safetensors") for name in found.files):
        raise CrosstrainError(f"{repository} has no safetensors weights, and nothing is unpickled")
    found.write(scratch / _PIN)
    scratch.replace(model.folder)


def _repository(model: HubModel) -> str:
    if not model.needs_timm:
        return model.repository
    import timm

    name = model.repository.removeprefix("timm/")
    if not timm.is_model_pretrained(name):
        hint = suggest(name, timm.list_models(pretrained=True))
        raise CrosstrainError(f'timm has no pretrained weights for "{name}"; {hint}')
    return timm.get_pretrained_cfg(name).hf_hub_id


def _checksums(model: HubModel, folder: Path) -> dict[str, str]:
    files = (file for pattern in _FILES[model.part] for file in sorted(folder.glob(pattern)))
    return {file.name: sha256_of(file) for file in files}
