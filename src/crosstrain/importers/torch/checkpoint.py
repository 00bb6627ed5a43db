"""Load a Hugging Face checkpoint, so that no tensor but a new head's starts at random."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from crosstrain.errors import CrosstrainError
from crosstrain.importers.labels import are_unnamed, labels_of, rows_of
from crosstrain.importers.original import Loading
from crosstrain.wording import counted, listed

# `torch.compile` puts this into the name of whichever module it wraps.
_COMPILED = r"_orig_mod\."
# Only pretraining reads a mask token.
_UNREAD = re.compile(r"(^|\.)mask_token$")
# Between a body and its classifier. A checkpoint of masked language modelling has none.
_POOLER = re.compile(r"(^|\.)pooler\.")
_ABSENT = "the checkpoint lacks it"


class _Attempt(NamedTuple):
    model: Any
    fresh: dict[str, str]
    """The tensors that started at random, each with what is wrong with the checkpoint's."""
    unused: list[str]
    saved_as: list[str]
    """The classes that the checkpoint's config names."""

    @property
    def head(self) -> list[str]:
        """The tensors outside the body, but for those that are tied to it."""
        body = set(map(id, self.model.base_model.state_dict(keep_vars=True).values()))
        tensors = self.model.state_dict(keep_vars=True).items()
        return [name for name, x in tensors if id(x) not in body and x.is_floating_point()]

    @property
    def new_head(self) -> list[str]:
        """The fresh tensors that make a new head: whole modules, up to and with the last one."""
        head, is_own_kind = self.head, type(self.model).__name__ in self.saved_as
        if is_own_kind and self.unused and any(self.fresh.get(name) == _ABSENT for name in head):
            return []  # It was saved with this head, which must be there under another name.
        kept = {name.rpartition(".")[0] for name in head if name not in self.fresh}
        new = [name for name in head if name.rpartition(".")[0] not in kept]
        return [*filter(_POOLER.search, self.fresh), *new] if new and new[-1] == head[-1] else []

    @property
    def lost(self) -> list[str]:
        """The other fresh tensors that the output depends on."""
        allowed, has_head = set(self.new_head), bool(self.head)
        read = (n for n in self.fresh if not _UNREAD.search(n))
        return [n for n in read if n not in allowed and (has_head or not _POOLER.search(n))]


def load(kind: Any, folder: Path, config: Any) -> tuple[Any, Loading]:
    """Load a body, or a language model."""
    return _described(_load(kind, folder, config))


def load_classifier(
    kind: Any, folder: Path, config: Any, outputs: int, classes: Sequence[str]
) -> tuple[Any, Loading]:
    """Load a classifier with `outputs` logits, which follow `classes` where those name them."""
    labels = labels_of(config.id2label, config.label2id)
    classes = classes if len(classes) == outputs else ()
    rows = rows_of(classes, labels) if classes else None
    if rows and rows != tuple(range(len(labels))):
        with torch.random.fork_rng(devices=[]):
            whole = _load(kind, folder, config)
        if not whole.new_head:
            _pick_logits(whole.model, rows)
            note = f"the classes {listed(classes)} take their logits from the head's id2label"
            return whole.model, Loading(notes=(note,), labels=labels)
    config.num_labels = outputs
    found = _load(kind, folder, config)
    if found.new_head or rows or not classes:
        return _described(found)
    if are_unnamed(labels):
        note = (
            f"its head has no names for its labels, so its rows stand for {listed(classes)} in "
            "that order; `args: {id2label: {0: NAME, ...}}` gives another"
        )
        return found.model, Loading(notes=(note,))
    cause = f"its head was trained for {listed(labels)}, and the classes are {listed(classes)}"
    remedy = "to keep the head, name its rows with `args: {id2label: {0: NAME, ...}}`"
    new = _reset_last_layer(found, outputs)
    note = f"{cause}, so a new head starts at random ({listed(new)}); {remedy}"
    return found.model, Loading(notes=(note,), must_train=dict.fromkeys(new, f"{cause}; {remedy}"))


def _described(found: _Attempt) -> tuple[Any, Loading]:
    new = found.new_head
    note = f"a new head starts at random, since the checkpoint has none that fits: {listed(new)}"
    return found.model, Loading(notes=(note,) if new else ())


def _load(kind: Any, folder: Path, config: Any) -> _Attempt:
    start, attempts = torch.get_rng_state(), []
    for renaming in _renamings(folder):
        # A new head is the same under any prefix.
        torch.set_rng_state(start)
        found = _attempt(kind, folder, config, renaming)
        if not found.lost:
            return found
        attempts.append((found.lost, found.fresh, found.unused))
    lost, fresh, unused = min(attempts, key=lambda each: len(each[0]))
    lines = [f"{name}: {fresh[name]}" for name in lost[:8]]
    lines += [f"and {len(lost) - 8:,} more"] if len(lost) > 8 else []
    lines += [f"the checkpoint's unused tensors are {listed(unused)}"] if unused else []
    raise CrosstrainError(
        f"{counted(len(lost), 'tensor')} of the model would start at random, and only a new head "
        "may; make the checkpoint, its config and `args` agree, or set `pretrained: false`:"
        + "".join(f"\n  {line}" for line in lines)
    )


def _renamings(folder: Path) -> list[dict[str, str]]:
    """The names as they are, and then without the prefix that a wrapper gave to all of them."""
    names: list[str] = []
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as tensors:
            names += tensors.keys()
    plain = {name: re.sub(_COMPILED, "", name) for name in names}
    shared = os.path.commonprefix([name.split(".")[:-1] for name in plain.values()])  # noqa: RUF071
    prefixes = ("".join(f"{part}." for part in shared[:n]) for n in range(len(shared) + 1))
    renamings = ({old: new.removeprefix(p) for old, new in plain.items()} for p in prefixes)
    return [
        {f"^{re.escape(old)}$": new for old, new in each.items() if old != new}
        for each in renamings
    ]


def _attempt(kind: Any, folder: Path, config: Any, renaming: dict[str, str]) -> _Attempt:
    model, report = kind.from_pretrained(
        folder,
        config=copy.deepcopy(config),
        key_mapping=renaming or None,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
    )
    causes = dict.fromkeys(report["missing_keys"], _ABSENT)
    for name, stored, wanted in report["mismatched_keys"]:
        causes[name] = f"the checkpoint has the shape {list(stored)}, and the model {list(wanted)}"
    state = model.state_dict()
    fresh = {n: causes[n] for n, x in state.items() if n in causes and x.is_floating_point()}
    return _Attempt(model, fresh, sorted(report["unexpected_keys"]), config.architectures or [])


def _pick_logits(model: Any, rows: tuple[int, ...]) -> None:
    """The weights keep the checkpoint's order, so they load from it and go back to it."""

    def pick(_model: Any, _inputs: Any, output: Any) -> dict[str, Any]:
        return {"logits": output["logits"].index_select(1, torch.tensor(rows))}

    model.register_forward_hook(pick)


def _reset_last_layer(found: _Attempt, outputs: int) -> list[str]:
    head, state = found.head, found.model.state_dict()
    names = [name for name in head if state[name].shape[:1] == (outputs,)]
    for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
        found.model.get_submodule(module).reset_parameters()
    return names
