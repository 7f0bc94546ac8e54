"""Lists labelled images, from directories of classes or from files of arrays."""

import collections
import itertools
import logging
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data import file_hashes, files, formats
from crossbeam.data.image import array_files, image_processing
from crossbeam.data.image.image_processing import HashedPath
from crossbeam.data.prefetch import prefetch
from crossbeam.data.splits import FileHashes, ItemGroup
from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache
from crossbeam.storage.content_hash import hash_arrays, hash_json

log = logging.getLogger(__name__)

IMAGE_FILE_FORMATS = ("image", formats.UNKNOWN_FORMAT)
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}
# Hugging Face's ImageFolder layout has these beside the images.
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
KEY_LENGTH = 16


class LabelledImage(NamedTuple):
    """An image file or an array of pixels, with its label.

    Attributes:
        location: The file, and any index in it, for error messages.
        label: The name of the class directory, or the label in the file.
        image: A path, or uint8 pixels.
        levels: The minimum and maximum of all images of over 8 bits in its class directory, if any.
    """

    location: str
    label: str | float
    image: HashedPath | np.ndarray
    levels: Sequence[float] = ()


def compute_image_keys(items: Sequence[LabelledImage]) -> list[str]:
    """Returns a content hash for each image, which is equal for duplicates."""
    keys = []
    for item in items:
        if isinstance(item.image, HashedPath):
            content_hash = item.image.content_hash
        else:
            content_hash = hash_arrays([item.image])
        keys.append(content_hash[:KEY_LENGTH])
    return keys


def read_labelled_images(patterns: Sequence[str], label_column: str) -> ItemGroup:
    """Returns the images that `patterns` name, and a hash of each array file or class directory.

    Args:
        patterns: Paths or globs of array files, or of directories with a subdirectory per class.
        label_column: The label column of any table of pixels, or "" to detect it.

    Raises:
        InputError: A file is unreadable, or an image has no class.
    """
    matches = {match for pattern in patterns for match in files.find_matches(pattern)}
    unique_paths = files.deduplicate_files(sorted(matches))
    items: list[LabelledImage] = []
    hashes: FileHashes = {}
    for path in unique_paths:
        if files.is_directory(path):
            group = _read_class_directories(path)
        elif array_files.is_idx_label_file(path) and len(unique_paths) > 1:
            continue  # It is read together with its file of images.
        else:
            group = _read_array_file(path, label_column)
        items += group.items
        hashes |= group.file_hashes
    log.info("Found %s images in %s.", f"{len(items):,}", ", ".join(patterns))
    return ItemGroup(items, hashes)


def list_image_files(directory: str) -> list[str]:
    """Returns the sorted images below `directory`.

    Raises:
        InputError: There are none, or there is a data file of another format.
    """
    image_files = [
        file
        for file in files.list_data_files(directory)
        if os.path.basename(file) not in METADATA_FILES
    ]
    if not image_files:
        raise InputError(f"{directory} holds no images")
    return files.validate_formats(image_files, IMAGE_FILE_FORMATS, "an image")


def _read_array_file(path: str, label_column: str) -> ItemGroup:
    arrays = array_files.read_image_arrays(path, label_column)
    pairs = zip(arrays.labels.tolist(), arrays.images, strict=True)
    items = [
        LabelledImage(f"{path} image {number}", label, image)
        for number, (label, image) in enumerate(pairs, 1)
    ]
    return ItemGroup(items, file_hashes.hash_files(arrays.source_files))


def _read_class_directories(root: str) -> ItemGroup:
    """Returns the images below `root`, each labelled with the name of its top-level directory."""
    files_by_class = collections.defaultdict(list)
    for file in list_image_files(root):
        class_name, separator, _ = file[len(root) + 1 :].partition("/")
        if not separator:
            raise InputError(
                f"{file} has no class; put each image in a directory named after its class"
            )
        files_by_class[class_name].append(file)
    _validate_not_splits(root, files_by_class)
    items = []
    directory_hashes: FileHashes = {}
    for class_name, class_files in files_by_class.items():
        image_hashes = file_hashes.hash_files(files.deduplicate_files(class_files))
        directory_hash = hash_json(list(image_hashes.values()))
        directory_hashes[f"{root}/{class_name}"] = directory_hash
        levels = _load_or_scan_levels(list(image_hashes), directory_hash)
        for file, content_hash in image_hashes.items():
            path = HashedPath(file)
            path.content_hash = content_hash
            items.append(LabelledImage(file, class_name, path, levels))
    return ItemGroup(items, directory_hashes)


def _validate_not_splits(root: str, class_names: Collection[str]) -> None:
    """Raises InputError if several subdirectories of `root` are splits, such as train and test."""
    split_names = [
        name for name in class_names if SPLIT_NAMES & set(re.findall("[a-z]+", name.casefold()))
    ]
    if len(split_names) < len(class_names):
        # Among ordinary classes, a name such as "test tube" is a class too.
        split_names = [name for name in split_names if name.casefold() in SPLIT_NAMES]
    if len(split_names) > 1:
        raise InputError(
            f"{root}/{split_names[-1]} looks like a split, not a class; "
            "use the directory of one split"
        )


def _load_or_scan_levels(image_files: Sequence[str], directory_hash: str) -> list[float]:
    """Returns the minimum and maximum over the images of more than 8 bits, or [] if none has.

    On a cache miss, every image is decoded, so an unreadable one raises InputError before training.
    """
    entry_path = disk_cache.get_cache_directory("readable") / f"{directory_hash}.json"
    cached_levels = checksummed_files.read_entry(entry_path)
    if isinstance(cached_levels, list):
        return cached_levels
    log.info("Checking %s images in %s.", f"{len(image_files):,}", os.path.commonpath(image_files))
    ranges = prefetch(
        lambda index: image_processing.read_high_depth_range(image_files[index]),
        range(len(image_files)),
        workers=0,
    )
    bounds = list(itertools.chain.from_iterable(ranges))
    levels = [min(bounds), max(bounds)] if bounds else []
    checksummed_files.write_entry(entry_path, levels)
    return levels
