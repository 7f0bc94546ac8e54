"""Labelled images in a directory for each class."""

import numpy as np
import pytest
from PIL import Image
from support.tiny_configs import make_image_config, resolve_workload

import crossbeam
from crossbeam import InputError


def create_workload(image_directory):
    config = make_image_config(
        "resnet", image_directory.parent, data__train=str(image_directory), data__holdout=0
    )
    return resolve_workload(config)


@pytest.fixture
def mixed_format_directory(tmp_path):
    formats = {"a/0.png": "PNG", "b/0.png": "PNG", "c/0.tga": "TGA", "c/1.jpe": "JPEG"}
    for index, (name, image_format) in enumerate(formats.items()):
        path = tmp_path / "dataset" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (index, 0, 0)).save(path, image_format)
    return tmp_path / "dataset"


def test_images_of_every_format_are_read(mixed_format_directory):
    (source,) = create_workload(mixed_format_directory).mixture()
    assert [example["label"] for example in source] == [0, 1, 2, 2]


def test_file_of_unsupported_format_is_rejected(mixed_format_directory):
    (mixed_format_directory / "a/scan.dcm").write_text("no picture")
    with pytest.raises(InputError, match="scan.dcm"):
        create_workload(mixed_format_directory).mixture()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("red/truncated.png", "truncated.png is not a readable image"),
        ("unlabelled.png", "unlabelled.png has no class"),
    ],
)
def test_invalid_image_is_rejected_before_run_is_written(tmp_path, name, message):
    config = make_image_config("resnet", tmp_path)
    (tmp_path / "images" / name).write_bytes((tmp_path / "images/red/0.png").read_bytes()[:200])
    with pytest.raises(InputError, match=message):
        crossbeam.train(config, tmp_path / "run")
    assert not (tmp_path / "run/config.json").exists()


def test_16_bit_images_share_one_intensity_scale(tmp_path):
    rng = np.random.default_rng(0)
    for class_name, mean_level in ("cold", 900), ("hot", 2800):
        class_directory = tmp_path / "dataset" / class_name
        class_directory.mkdir(parents=True)
        for index in range(3):
            pixels = np.uint16(rng.normal(mean_level, 100, (8, 8)))
            Image.fromarray(pixels).save(class_directory / f"{index}.png")
    workload = create_workload(tmp_path / "dataset")
    (source,) = workload.mixture()
    means = [workload.transform(example, None, False)["image"].mean() for example in source]
    assert max(means[:3]) < 50
    assert min(means[3:]) > 200
