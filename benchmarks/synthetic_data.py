"""Seeded data of any size, for timings in which the content does not matter.

Evaluation data needs another `seed` than training data, or it is removed from training as a copy.
"""

import csv
import random
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image


def _generate_vocabulary(rng: random.Random) -> list[str]:
    return ["".join(rng.choices("etaoinshrdlucm", k=rng.randint(1, 8))) for _ in range(5000)]


def write_text(path: Path, size: int, seed: int = 0) -> Path:
    """Writes `size` characters of random words."""
    rng = random.Random(seed)
    path.write_text(" ".join(rng.choices(_generate_vocabulary(rng), k=size // 5))[:size])
    return path


def write_table(path: Path, row_count: int, max_words: int, seed: int = 0) -> Path:
    """Writes a CSV of texts of up to `max_words`, three short choices, and a label from 0 to 2."""
    rng = random.Random(seed)
    vocabulary = _generate_vocabulary(rng)
    with path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "a", "b", "c", "label"])
        for index in range(row_count):
            lengths = [rng.randint(max_words // 4, max_words), *rng.choices([2, 3, 4], k=3)]
            texts = [" ".join(rng.choices(vocabulary, k=length)) for length in lengths]
            writer.writerow([*texts, index % 3])
    return path


def write_images(directory: Path, count: int, side: int, seed: int = 0) -> Path:
    """Writes square JPEGs of upsampled noise, in the class directories a, b and c."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        class_directory = directory / "abc"[index % 3]
        class_directory.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(rng.integers(0, 256, (side // 4, side // 4, 3), np.uint8))
        noise.resize((side, side)).save(class_directory / f"{index}.jpg")
    return directory


def write_volumes(directory: Path, count: int, shape: tuple[int, ...], seed: int = 0) -> Path:
    """Writes noisy volumes in KiTS19's layout, each with two nested labelled boxes."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, np.uint8)
    mask[4:12, 4:12, 4:12] = 1
    mask[6:9, 6:9, 6:9] = 2
    for index in range(count):
        case_directory = directory / f"case_{index:05}"
        case_directory.mkdir(parents=True)
        voxels = rng.integers(0, 200, shape, np.int16) + mask * np.int16(100)
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(case_directory / "imaging.nii")
        nibabel.Nifti1Image(mask, np.eye(4)).to_filename(case_directory / "segmentation.nii")
    return directory
