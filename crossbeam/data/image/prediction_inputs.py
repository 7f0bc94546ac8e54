"""Lists the images in the input of an image classifier's `predict`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossbeam.data import files
from crossbeam.data.image import classification_dataset
from crossbeam.errors import InputError

MAX_CHANNEL_COUNT = 4  # RGBA.


def list_input_images(inputs: Any) -> Sequence[Any]:
    """Returns a path or the pixels of each image.

    Args:
        inputs: A file, a directory or a glob; an array of one or more images; or a list or tuple.

    Raises:
        InputError: If there are no images, or if an array's shape is ambiguous.
    """
    images: Sequence[Any]
    if isinstance(inputs, str | os.PathLike):
        images = _find_image_files(os.fspath(inputs))
    elif isinstance(inputs, list | tuple):
        images = inputs
    else:
        images = _split_array(inputs)
    if not images:
        raise InputError("there are no images to classify")
    return images


def _find_image_files(pattern: str) -> list[str]:
    paths = []
    for path in sorted(files.find_matches(pattern)):
        if files.is_directory(path):
            paths += classification_dataset.list_image_files(path)
        else:
            paths.append(path)
    return paths


def _split_array(array: Any) -> list[Any]:
    """Returns the images along the first axis of `array`, or else `array` as the only image."""
    shape = np.shape(array)
    is_grayscale_batch = len(shape) == 3 and shape[2] > MAX_CHANNEL_COUNT
    if is_grayscale_batch and shape[0] == 3:
        raise InputError(
            f"an array of shape {shape} may be three grey images or one in colour; "
            "give a list of images"
        )
    return list(array) if is_grayscale_batch or len(shape) == 4 else [array]
