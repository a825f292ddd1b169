"""What looks wrong in a user's own images, as sentences for warnings."""

import hashlib
from pathlib import Path

import numpy as np

from flatsharp.data._readers.viewer import Viewer
from flatsharp.data.split import Split

FAINT = 16  # of 255: an image with less contrast is nearly blank


def about_pixels(split: Split, part: str, path: Path, viewer: Viewer, fitted: bool) -> list[str]:
    """Whether `viewer` brightened the images of `split`, and whether they came out blank."""
    doubts = []
    if viewer.met_16_bits and viewer.bits < 16:
        doubts.append(
            f"the 16-bit images in {path} all stay under {1 << viewer.bits:,} of 65,536, so they "
            f"were read as {viewer.bits}-bit ones. Save them as 8-bit to choose the scale yourself."
        )
    if not all(map(_is_blank, images := split.images.numpy())):
        return doubts
    levels = images.mean(axis=(2, 3))
    if viewer.met_transparency and levels.min() > 255 - FAINT:
        why = "they are transparent, and little shows on white. Save them on a dark ground"
    elif viewer.met_16_bits:
        why = "they use little of their 16-bit range. Stretch their values over 0 to 255"
    elif levels.max() < FAINT:
        why = (
            f"they stay under {FAINT} of 255, as masks and dim 16-bit colour TIFFs do. "
            "Stretch their values over 0 to 255"
        )
    else:
        where = "the central square that image_size keeps" if fitted else "each file"
        why = f"{where} is almost all one colour. Look at the files"
    return [*doubts, f"all {len(split):,} {part} images in {path} come out nearly blank: {why}."]


def _is_blank(image: np.ndarray) -> bool:
    darkest, lightest = np.percentile(image, [0.1, 99.9], axis=(1, 2))  # less stray pixels
    return bool((lightest - darkest < FAINT).all())


def about_overlap(train: Split, test: Split, path: Path) -> list[str]:
    """Whether the test images are unseen."""
    seen = {hashlib.sha256(image).digest() for image in train.images.numpy()}
    again = sum(hashlib.sha256(image).digest() in seen for image in test.images.numpy())
    doubt = (
        f"{again:,} of the {len(test):,} test images read from {path} are also training images, "
        "so test results will mislead. Keep each image in one split."
    )
    return [doubt] if again else []
