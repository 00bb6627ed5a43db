"""Recognise a segmentation dataset, whose folders of images and masks are no classes."""

import re
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from crosstrain.data.sources.naming import split_named, words_of
from crosstrain.data.sources.tree import Contents, first_with_images

_IMAGES = re.compile(r"(jpe?g|png|rgb)?(images?|imgs?)(tr|ts)?|inputs?|leftimg")
_MASKS = re.compile(
    r"(masks?|labels?)(tr|ts)?|seg(ment\w*|s|maps?)?|ann(s|os?|ot\w*)?|gts?|truths?|groundtruths?"
    r"|trimaps?|targets?"
)
_FILES_PAIRED, _PAIRS_OPENED = 200, 5
_MOST_MASK_COLOURS, _FEWEST_IMAGE_COLOURS = 32, 100


def images_and_masks(root: Contents, names: Sequence[str]) -> tuple[str, str] | None:
    """Find two of these folders of which the second holds the masks of the first."""
    for images, masks in permutations(names, 2):
        if _are_named_so(words_of(images), words_of(masks)):
            return images, masks
    files = {name: _by_subject(first_with_images(root.inside(name))) for name in names}
    for images, masks in permutations(names, 2):
        if len(names) > 2 and not any(map(_MASKS.fullmatch, words_of(masks))):
            continue
        # Classes whose files are numbered alike pair too, so only the pixels can tell.
        paired = sorted(files[images].keys() & files[masks].keys())
        tried = [(files[images][each], files[masks][each]) for each in paired[:_PAIRS_OPENED]]
        if len(paired) > len(files[masks]) / 2 and _are_masks(tried):
            return images, masks
    return None


def _are_named_so(images: list[str], masks: list[str]) -> bool:
    """`imgs` and `masks` are, as are `train` and `train_masks`, but not `face` and `face_mask`."""
    others = [word for word in images if not _IMAGES.fullmatch(word)]
    if not any(map(_MASKS.fullmatch, masks)) or any(map(_MASKS.fullmatch, images)):
        return False
    return set(others) <= set(masks) and (others != images or any(map(split_named, others)))


def _by_subject(folder: Contents) -> dict[tuple[str, ...], str]:
    """Give `img_7.jpg` and `7_mask.png` the same key."""
    files = {}
    for name in folder.images[:_FILES_PAIRED]:
        words = re.findall(r"[^\W\d_]+|\d+", Path(name).stem.lower())
        subject = tuple(w for w in words if not (_MASKS.fullmatch(w) or _IMAGES.fullmatch(w)))
        files[subject] = f"{folder.path}/{name}"
    return files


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
