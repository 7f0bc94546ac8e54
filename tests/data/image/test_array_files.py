"""Labelled images in IDX files, .npz files and tables of pixels."""

import gzip
import struct

import numpy as np
import pytest

from crossbeam import InputError
from crossbeam.data.image import classification_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 4), np.uint8)
# Constant corners identify the label column of a table that has no header.
PIXELS[:, 0, 0] = 0
PIXELS[:, -1, -1] = 0
FLAT_PIXELS = PIXELS.reshape(6, 16)
LABELS = [3, 1, 1, 0, 3, 0]


def write_idx_files(directory):
    images = struct.pack(">4B3I", 0, 0, 8, 3, *PIXELS.shape) + PIXELS.tobytes()
    labels = struct.pack(">4BI6B", 0, 0, 8, 1, 6, *LABELS)
    (directory / "a-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (directory / "a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return directory / "a-*"


def write_npz(directory):
    np.savez(directory / "a.npz", y=LABELS, x=PIXELS[..., None] / 255)
    return directory / "a.npz"


def write_headerless_table(directory):
    np.savetxt(directory / "a.csv.gz", np.c_[FLAT_PIXELS, LABELS], delimiter=",")
    return directory / "a.csv.gz"


def write_table_with_title(directory):
    column_names = ["Label", *(f"pixel{index}" for index in range(16))]
    np.savetxt(
        directory / "a.csv",
        np.c_[LABELS, FLAT_PIXELS],
        fmt="%d",
        delimiter=";",
        header="My digits\n\n" + ";".join(column_names),
        comments="",
        encoding="utf-8-sig",
    )
    return directory / "a.csv"


@pytest.mark.parametrize(
    "write_files", [write_idx_files, write_npz, write_headerless_table, write_table_with_title]
)
def test_every_format_gives_same_images_and_labels(tmp_path, write_files):
    pattern = str(write_files(tmp_path))
    items = classification_dataset.read_labelled_images([pattern], label_column="").items
    assert [float(item.label) for item in items] == LABELS
    assert np.array_equal([item.image for item in items], PIXELS)


def test_pickled_array_in_npz_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=np.array(LABELS, object))
    with pytest.raises(InputError, match="a.npz is not an .npz file of plain arrays"):
        classification_dataset.read_labelled_images([str(tmp_path / "a.npz")], label_column="")
