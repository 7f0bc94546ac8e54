"""Writes small synthetic data sets."""

import csv
import random
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

WORDS = [
    "the",
    "a",
    "quick",
    "slow",
    "fox",
    "dog",
    "jumps",
    "sleeps",
    "over",
    "under",
    "and",
    "then.\n",
]


def generate_text(size, seed=0):
    """Returns `size` characters of random words."""
    return " ".join(random.Random(seed).choices(WORDS, k=size))[:size]


def write_table(path, rows, header="text,label"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def write_fox_table(directory):
    """Writes table.csv, in which every target column says whether `text` starts with "fox".

    `label` is a class, `score` a number, `right` a multiple-choice answer among `other` and
    `third`, and `reply` a response.
    """
    rng = random.Random(0)
    rows = []
    for index in range(96):
        word = rng.choice(["fox", "dog"])
        length = 25 if index == 5 else rng.randint(1, 9)
        text = f"{word} {generate_text(length, index)}"
        if word == "fox":
            rows.append([text, "fox", "dog", "Fox", 1.5, "A", "ff"])
        else:
            rows.append([text, "dog", "fox", "Dog", 0.5, "B", "dd"])
    header = "text,other,third,label,score,right,reply"
    return write_table(Path(directory, "table.csv"), rows, header)


def write_color_images(directory):
    """Writes images/, with a class for each primary colour and stray files among the images."""
    rng = np.random.default_rng(0)
    root = Path(directory, "images")
    for channel, class_name in enumerate(["red", "green", "blue"]):
        (root / class_name).mkdir(parents=True, exist_ok=True)
        for stray_name in ".DS_Store", "._0.png", "Thumbs.db":
            (root / class_name / stray_name).write_text("no image")
        for index in range(12):
            pixels = rng.integers(20, 40, (10 + index, 14, 3)) + 170 * np.eye(3)[channel]
            Image.fromarray(np.uint8(pixels)).save(root / class_name / f"{index}.png")
    return root


def write_box_volumes(directory):
    """Writes volumes/, in the Decathlon's layout. Each volume has a bright box and a dark box."""
    rng = np.random.default_rng(0)
    root = Path(directory, "volumes")
    for index in range(6):
        mask = np.zeros((7 + index, 12, 10), np.uint8)
        mask[1:5, 1 : 3 + index % 3, 2:8] = 1
        mask[2:6, 7:11, index : index + 4] = 2
        image = 500 + np.array([0, 100, -100])[mask] + rng.normal(0, 5, mask.shape)
        for subdirectory, voxels in ("imagesTr", image), ("labelsTr", mask):
            (root / subdirectory).mkdir(parents=True, exist_ok=True)
            path = root / subdirectory / f"scan{index}.nii.gz"
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(path)
    labels = '{"labels": {"0": "background", "1": "bright", "2": "dark"}}'
    (root / "dataset.json").write_text(labels)
    return root
