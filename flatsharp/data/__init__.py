"""Image data sets, their subsets and their corruptions. See docs/data.md."""

from flatsharp.data.catalogue import DATASETS, FETCHABLE, dataset_name
from flatsharp.data.corrupted import CorruptionSet, corruption_set
from flatsharp.data.decode import MAX_IMAGE_SIZE
from flatsharp.data.download import fetch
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
    "dataset_name",
    "fetch",
    "load_images",
]
