"""Converts between Hugging Face's preprocessor_config.json and an image model's preprocessing.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

import json
from collections.abc import Sequence
from typing import Any

from PIL import Image

from crossbeam.data.image.image_processing import ImagePreprocessing
from crossbeam.errors import InputError
from crossbeam.interop.hf.family import HfConfig
from crossbeam.storage import hub

CONFIG_FILE = "preprocessor_config.json"
# The only implemented value of each of these keys.
REQUIRED_KEYS = {
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_center_crop": False,
}
# ConvNeXt's processor, which ResNet uses, crops only below this size.
MIN_UNCROPPED_SIZE = 384


def read_processor_config(
    source: str, family_name: str, hf_config: HfConfig
) -> tuple[int, dict[str, Any]]:
    """Returns a model's image size, and its preprocessing for `ImagePreprocessing.from_stored`.

    An omitted key has the default of transformers' processor for the family.

    Args:
        source: The model's directory or hub name.
        family_name: "vit" or "resnet".
        hf_config: The content of the model's config.json.

    Raises:
        InputError: The processor, or one of its settings, is not implemented.
    """
    stored_config = hub.fetch_json(source, CONFIG_FILE) or {}
    config = {key: value for key, value in stored_config.items() if value is not None}
    for key, required_value in REQUIRED_KEYS.items():
        if config.get(key, required_value) != required_value:
            raise InputError(
                f"{source} has {key}={config[key]}, but only {required_value} is implemented"
            )
    size = config.get("size", hf_config.get("image_size", 224))
    sides: set[Any] = set(size.values()) if isinstance(size, dict) else {size}
    if len(sides) > 1:
        raise InputError(f"{source} has size={size}, but only square images are implemented")
    image_size = sides.pop()

    processor_type = (
        config.get("image_processor_type") or config.get("feature_extractor_type") or family_name
    )
    is_convnext = processor_type.startswith(("ConvNext", "resnet"))
    if not is_convnext and not processor_type.lower().startswith("vit"):
        raise InputError(
            f"{source} has a {processor_type}, but only ViT's and ConvNeXt's are implemented"
        )
    is_cropped = is_convnext and image_size < MIN_UNCROPPED_SIZE
    default_resample = Image.Resampling.BICUBIC if is_convnext else Image.Resampling.BILINEAR
    is_normalized = config.get("do_normalize", True)
    return image_size, {
        "centre": config.get("crop_pct", 0.875) if is_cropped else 0.0,
        "resample": config.get("resample", default_resample.value),
        "mean": _broadcast_to_rgb(config.get("image_mean", 0.5) if is_normalized else 0),
        "std": _broadcast_to_rgb(config.get("image_std", 0.5) if is_normalized else 1),
    }


def create_processor_files(image_size: int, preprocessing: ImagePreprocessing) -> dict[str, str]:
    """Returns the text of preprocessor_config.json, by file name."""
    config: dict[str, object] = {
        "resample": preprocessing.resample,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    if preprocessing.crop_fraction:
        config["size"] = {"shortest_edge": image_size}
        config["crop_pct"] = preprocessing.crop_fraction
        config["image_processor_type"] = "ConvNextImageProcessor"
    else:
        config["size"] = {"height": image_size, "width": image_size}
        config["image_processor_type"] = "ViTImageProcessor"
    return {CONFIG_FILE: json.dumps(config, indent=1)}


def _broadcast_to_rgb(value: float | list[float]) -> Sequence[float]:
    return value if isinstance(value, list) else [value] * 3
