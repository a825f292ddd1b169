"""Image data sets, their subsets and their corruptions. See docs/data.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flatsharp.data._readers.decode import MAX_IMAGE_SIZE
    from flatsharp.data._readers.download import data_file, fetch
    from flatsharp.data.catalogue import DATASETS, FETCHABLE, dataset_name
    from flatsharp.data.corrupted import CorruptionSet, corruption_set
    from flatsharp.data.load import load_images
    from flatsharp.data.split import ImageSet, Split

__all__ = [
    "DATASETS",
    "FETCHABLE",
    "MAX_IMAGE_SIZE",
    "CorruptionSet",
    "ImageSet",
    "Split",
    "corruption_set",
    "data_file",
    "dataset_name",
    "fetch",
    "load_images",
]
_HOMES = {
    "DATASETS": "catalogue",
    "FETCHABLE": "catalogue",
    "dataset_name": "catalogue",
    "CorruptionSet": "corrupted",
    "corruption_set": "corrupted",
    "MAX_IMAGE_SIZE": "_readers.decode",
    "data_file": "_readers.download",
    "fetch": "_readers.download",
    "load_images": "load",
    "ImageSet": "split",
    "Split": "split",
}


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that training and augmentation import without the file readers.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
