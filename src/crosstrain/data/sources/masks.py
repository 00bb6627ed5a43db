"""Recognise a segmentation dataset, whose folders of images and masks are no classes."""

import re
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

from crosstrain.data.sources.naming import SPLITS, split_hinted, split_named, words_of
from crosstrain.data.sources.tree import MAX_DEPTH, Contents, first_with_images

_IMAGES = re.compile(r"(jpe?g|png|rgb)?(images?|imgs?)(tr|ts)?|inputs?|leftimg")
_MASKS = re.compile(
    r"(masks?|labels?)(tr|ts)?|seg(ment\w*|s|maps?)?|ann(s|os?|ot\w*)?|gts?|truths?|groundtruths?"
    r"|trimaps?|targets?"
)
_FOLDERS_TRIED, _FILES_PAIRED, _PAIRS_OPENED = 8, 200, 5
_MOST_MASK_COLOURS, _FEWEST_IMAGE_COLOURS = 32, 100
_Files = dict[tuple[str, ...], str]


def find_masks(path: Path) -> dict[str, Any] | None:
    """Give the `folder` and `masks` of a dataset, if this folder seems to hold both."""
    if not path.is_dir():
        return None
    root = Contents.of(str(path))
    for _ in range(MAX_DEPTH):
        if root.images or len(names := root.with_images()) != 1:
            break
        root = root.inside(names[0])
    names = root.with_images()
    splits = {split: root.inside(name) for name in names if (split := split_named(name))}
    if found := _beside(root):
        return found
    inner = {split: found for split, each in splits.items() if (found := _beside(each))}
    if "train" in inner:
        return {key: {s: each[key] for s, each in inner.items()} for key in ("folder", "masks")}
    first = first_with_images(root)
    files = _by_subject(first, [name for name in first.images if not is_mask_name(name)])
    masks = _by_subject(first, list(filter(is_mask_name, first.images)))
    return {"folder": root.path, "masks": root.path} if _pair_up(files, masks) else None


def _beside(root: Contents) -> dict[str, Any] | None:
    """Find a folder of images and one of masks, or such a pair for each split, as `train_masks`."""
    names, pairs = root.with_images(), {}
    if len(names) > _FOLDERS_TRIED:
        return None
    for split in SPLITS:
        if found := images_and_masks(root, [n for n in names if split_hinted(n) == split]):
            pairs[split] = [f"{root.path}/{name}" for name in found]
    if "train" in pairs and len(pairs) > 1:
        sides = enumerate(("folder", "masks"))
        return {key: {split: each[n] for split, each in pairs.items()} for n, key in sides}
    if found := images_and_masks(root, names):
        return {"folder": f"{root.path}/{found[0]}", "masks": f"{root.path}/{found[1]}"}
    return None


def images_and_masks(root: Contents, names: Sequence[str]) -> tuple[str, str] | None:
    """Find two of these folders of which the second holds the masks of the first."""
    for images, masks in permutations(names, 2):
        if _are_named_so(words_of(images), words_of(masks)):
            return images, masks
    firsts = {name: first_with_images(root.inside(name)) for name in names}
    files = {name: _by_subject(each, each.images) for name, each in firsts.items()}
    for images, masks in permutations(names, 2):
        if len(names) > 2 and not is_mask_name(masks):
            continue
        if _pair_up(files[images], files[masks]):
            return images, masks
    return None


def _pair_up(images: _Files, masks: _Files) -> bool:
    # Classes whose files are numbered alike pair too, so only the pixels can tell.
    paired = sorted(images.keys() & masks.keys())
    tried = [(images[each], masks[each]) for each in paired[:_PAIRS_OPENED]]
    return len(paired) > len(masks) / 2 and _are_masks(tried)


def _are_named_so(images: list[str], masks: list[str]) -> bool:
    """`imgs` and `masks` are, as are `train` and `train_masks`, but not `face` and `face_mask`."""
    others = [word for word in images if not _IMAGES.fullmatch(word)]
    if not any(map(_MASKS.fullmatch, masks)) or any(map(_MASKS.fullmatch, images)):
        return False
    return set(others) <= set(masks) and (others != images or any(map(split_named, others)))


def _by_subject(folder: Contents, names: Sequence[str]) -> _Files:
    return {subject_of(Path(n).stem): f"{folder.path}/{n}" for n in names[:_FILES_PAIRED]}


def subject_of(name: str) -> tuple[str, ...]:
    """Give `img_007` and `7_mask` the same key."""
    words = (word.lstrip("0") for word in re.findall(r"[^\W\d_]+|\d+", name.lower()))
    return tuple(w for w in words if not (_MASKS.fullmatch(w) or _IMAGES.fullmatch(w)))


def is_mask_name(name: str) -> bool:
    return any(map(_MASKS.fullmatch, words_of(name)))


def _are_masks(pairs: Sequence[tuple[str, str]]) -> bool:
    """A mask has its image's size, and a few flat colours where the image has many."""
    from PIL import Image

    has_regions = False
    for image, mask in pairs:
        try:
            with Image.open(image) as picture, Image.open(mask) as regions:
                colours = regions.convert("RGB").getcolors(_MOST_MASK_COLOURS)
                if not colours or picture.size != regions.size:
                    return False
                if picture.convert("RGB").getcolors(_FEWEST_IMAGE_COLOURS):
                    return False
        except Exception:  # Preparing reports broken files, whatever Pillow raises for them.
            return False
        has_regions |= len(colours) > 1
    return has_regions
