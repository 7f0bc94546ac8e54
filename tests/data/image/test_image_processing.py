"""Decoding, resizing and augmenting single images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from crossbeam.data.image import image_processing
from crossbeam.data.image.image_processing import AugmentationConfig, ImagePreprocessing


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def test_every_mode_decodes_to_displayed_pixels(tmp_path):
    pixels = np.zeros((16, 32), np.uint8)
    pixels[:8, :16] = 255
    pixels[8:] = 128
    image = Image.fromarray(pixels)
    image.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=create_exif(6), quality=100)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    image.convert("P").save(tmp_path / "palette.gif")
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "16_bit.png")
    black_with_alpha = np.dstack([np.zeros_like(pixels)] * 3 + [255 - pixels])
    Image.fromarray(black_with_alpha).save(tmp_path / "transparent.png")

    expected = np.dstack([pixels] * 3)
    for variant in [*tmp_path.iterdir(), pixels, pixels / 255, np.stack([pixels] * 3), image]:
        np.testing.assert_allclose(image_processing.decode_image(variant), expected, atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_every_exif_orientation_matches_pillow(tmp_path, name):
    path = tmp_path / name
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4), np.uint8)
    for orientation in range(1, 9):
        Image.fromarray(pixels).save(path, exif=create_exif(orientation))
        expected = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        assert image_processing.decode_image(path).tobytes() == expected.tobytes()


@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    crop=st.floats(0, 0.99),
    crop_fraction=st.sampled_from([0, 0.875]),
    seed=st.integers(0, 99),
)
def test_crop_stays_inside_image_of_any_size(height, width, crop, crop_fraction, seed):
    image = Image.new("RGB", (width, height), "white")
    preprocessing = ImagePreprocessing(crop_fraction)
    config = AugmentationConfig(image_size=8, crop=crop, flip="all")
    rng = np.random.default_rng(seed)
    augmented = image_processing.augment_image(image, config, preprocessing, rng)
    resized = image_processing.resize_image(image, 8, preprocessing)
    for pixels in augmented, resized:
        assert pixels.shape == (8, 8, 3)
        assert (pixels == 255).all()


def test_thin_image_is_cropped_before_it_is_enlarged(monkeypatch):
    pixels = np.zeros((2, 3000, 3), np.uint8)
    pixels[:, 1490:1510] = 200
    requested_sizes = []
    resize = Image.Image.resize

    def record_resize(image, size, *args):
        requested_sizes.append(size)
        return resize(image, size, *args)

    monkeypatch.setattr(Image.Image, "resize", record_resize)
    cropped = image_processing.resize_image(pixels, 112, ImagePreprocessing(crop_fraction=0.875))
    assert (cropped == 200).all()
    assert requested_sizes == [(112, 112)]
