"""Fetch a model from the Hugging Face hub, and hold it to a commit and its files' checksums."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosstrain import events
from crosstrain.data.prepared import TOKENIZER
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.files import describe_download, remove, sha256_of
from crosstrain.locks import hold, locked
from crosstrain.models.hub_model import TOKENIZER_SETTINGS, HubModel, describe_hub_error
from crosstrain.results.records import HubPin, Vocabulary

_PIN = "pin.json"
# Neither code nor a pickle is ever fetched.
_CONFIGS = ["config.json", "preprocessor_config.json"]
_FILES = {
    "config": _CONFIGS,
    "weights": [*_CONFIGS, "model*.safetensors*"],
    "tokenizer_files": [TOKENIZER, *TOKENIZER_SETTINGS],
}
_fetched: dict[HubModel, Path] = {}


def fetch(model: HubModel, pin: HubPin | None, beside: HubModel | None = None) -> Path:
    """Fetch what `pin` names, wherever the revision has moved, and return its folder.

    With `beside`, which is in the cache, take that one's commit. From now on `folder_of` and
    `pin_of` answer for what was fetched.
    """
    pin = _same_commit(beside) if beside else pin
    folder = _place(model, pin)
    hold(folder)
    if not folder.exists():
        with locked(folder):
            if not folder.exists():
                _download(model, pin, folder)
    if pin and not _holds(folder, pin):
        raise _not_as_pinned(model, pin)
    _fetched[model] = folder
    return folder


def cached(model: HubModel, pin: HubPin | None, beside: HubModel | None = None) -> Path | None:
    """Give the folder that `fetch` would, if there is nothing to download."""
    if beside and not beside.folder.exists():
        return None
    folder = _place(model, _same_commit(beside) if beside else pin)
    hold(folder)
    return folder if folder.exists() else None


def folder_of(model: HubModel) -> Path:
    return _fetched.get(model, model.folder)


def pin_of(model: HubModel) -> HubPin:
    hold(folder := folder_of(model))
    pin = HubPin.read(folder / _PIN)
    if _checksums(model, folder) != pin.files:
        raise CrosstrainError(f"{folder}: its files have changed; delete it to fetch it again")
    return pin


def tokenizer_pin(model: HubModel, known: Vocabulary | None, commit: str | None) -> HubPin:
    """Pin the tokenizer that a study has read, or else the one at its model's `commit`."""
    files = {TOKENIZER: known.sha256} if known and known.sha256 else {}
    commit = (known and known.commit) or commit or model.revision or "main"
    return HubPin(repository=model.repository, commit=commit, files=files)


def _same_commit(model: HubModel) -> HubPin:
    return HubPin.read(model.folder / _PIN).model_copy(update={"files": {}})


def _place(model: HubModel, pin: HubPin | None) -> Path:
    """A pinned commit has its own folder, since other studies may be reading the revision's."""
    if pin is None or (model.folder.exists() and _holds(model.folder, pin)):
        return model.folder
    return replace(model, revision=f"{pin.repository}@{pin.commit}").folder


def _holds(folder: Path, pin: HubPin) -> bool:
    found = HubPin.read(folder / _PIN)
    # Version 0.2 recorded no commit for a tokenizer, so there its digest alone decides.
    is_commit = found.commit == pin.commit or not _is_commit(pin.commit)
    return is_commit and pin.files.items() <= found.files.items()


def _is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def _not_as_pinned(model: HubModel, pin: HubPin) -> CrosstrainError:
    key = "`tokenizer: NAME@COMMIT`" if model.part == "tokenizer_files" else "`revision`"
    return CrosstrainError(
        f"{pin.repository}: its files at {pin.commit} are not those that this study read; to "
        f"train on other ones, name their commit with {key}"
    )


def _download(model: HubModel, pin: HubPin | None, folder: Path) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    # A fixed name, so that an interrupted download goes on where it stopped.
    scratch = folder.with_suffix(".download")
    repository = pin.repository if pin else _repository(model)
    patterns, commit = _FILES[model.part], pin.commit if pin else model.revision
    try:
        if not (commit and _is_commit(commit)):
            address = hf_hub_url(repository, patterns[0], revision=commit)
            commit = str(get_hf_file_metadata(address).commit_hash)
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
        raise CrosstrainError(f"cannot fetch {repository}:{describe_hub_error(error)}") from None
    found = HubPin(repository=repository, commit=commit, files=_checksums(model, scratch))
    if pin and not pin.files.items() <= found.files.items():
        remove(scratch)
        raise _not_as_pinned(model, pin)
    if model.part == "weights" and not any(name.endswith(".safetensors") for name in found.files):
        raise CrosstrainError(f"{repository} has no safetensors weights, and nothing is unpickled")
    if model.part == "tokenizer_files" and TOKENIZER not in found.files:
        raise CrosstrainError(
            f"{repository} has no {TOKENIZER}; set the dataset's `tokenizer` to a repository or "
            "a folder with the same tokens, such as that of the model that it was tuned from"
        )
    found.write(scratch / _PIN)
    scratch.replace(folder)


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
