"""Reads NIfTI volumes, converts them to a model's geometry, and converts masks back.

The model's geometry has the RAS orientation: its axes run from left to right, from posterior to
anterior, and from inferior to superior.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import nibabel
import numpy as np
import scipy.ndimage
from nibabel import Nifti1Image, orientations

from crossbeam.data import formats, limits
from crossbeam.errors import InputError
from crossbeam.storage import paths

MAX_VOXELS = 2**31
FLOAT32_BYTES = 4
# The orders of spline interpolation.
NEAREST = 0
LINEAR = 1

_READ_ERRORS = (OSError, nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError)


@contextlib.contextmanager
def open_volume(path: paths.PathLike) -> Iterator[Nifti1Image]:
    """Reads and validates a file's header. Its voxels are readable only within the `with` block.

    Raises:
        InputError: The file is malformed, or fails `validate_volume`.
    """
    try:
        with formats.open_decompressed(path) as stream:
            yield validate_volume(Nifti1Image.from_stream(stream), path)  # type: ignore[arg-type]
    except _READ_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is not a readable NIfTI-1 file: {reason}") from None


def validate_volume(volume: Nifti1Image, name: object) -> Nifti1Image:
    """Returns `volume`, or raises an InputError about `name` if its shape or affine is unusable."""
    voxel_count = math.prod(volume.shape)
    if len(volume.shape) not in (3, 4) or not 0 < voxel_count <= MAX_VOXELS:
        raise InputError(f"{name} has shape {volume.shape}, not 3 or 4 axes and 1 to 2**31 voxels")
    # All stored voxels are read at once, and then converted to float32.
    voxel_bytes = volume.get_data_dtype().itemsize + FLOAT32_BYTES
    limits.validate_memory(name, voxel_count * voxel_bytes)
    if not np.isfinite(volume.affine).all() or np.isnan(_get_orientation(volume)).any():
        raise InputError(f"{name} has no usable affine: it is not finite, or is singular")
    return volume


def get_spacing(volume: Nifti1Image) -> np.ndarray:
    """Returns the size of a voxel along each RAS axis."""
    return nibabel.affines.voxel_sizes(volume.affine)[_get_ras_axis_order(volume)]


def read_ras_voxels(volume: Nifti1Image) -> np.ndarray:
    """Returns the voxels in float32, with the three RAS axes followed by a channel axis."""
    voxels = volume.get_fdata(caching="unchanged", dtype=np.float32)
    voxels_XxYxZxC = voxels.reshape(*volume.shape[:3], -1)
    return orientations.apply_orientation(voxels_XxYxZxC, _get_orientation(volume))


def resample_voxels(voxels_XxYxZ: np.ndarray, shape: Sequence[int], order: int) -> np.ndarray:
    """Interpolates to `shape` with splines of this `order`, preserving the physical extent."""
    if voxels_XxYxZ.shape == tuple(shape):
        return voxels_XxYxZ
    factors = np.divide(shape, voxels_XxYxZ.shape)
    return scipy.ndimage.zoom(voxels_XxYxZ, factors, order=order, mode="nearest", grid_mode=True)


def preprocess_volume(
    volume: Nifti1Image, name: object, spacing: Sequence[float], intensity: Sequence[float]
) -> np.ndarray:
    """Returns the voxels reoriented to RAS, resampled and normalized, with channels last.

    Args:
        volume: The scan.
        name: Its name in error messages.
        spacing: The target size of a voxel along each RAS axis.
        intensity: The low and the high value to clip to, then the mean and the standard deviation
            to normalize with. If empty, each channel is normalized by its own statistics.

    Raises:
        InputError: A voxel is not finite, or the result would be too large.
    """
    voxels_XxYxZxC = read_ras_voxels(volume)
    if not np.isfinite(voxels_XxYxZxC).all():
        raise InputError(f"{name} has voxels that are not finite")
    channel_count = voxels_XxYxZxC.shape[3]
    shape = np.maximum(1, np.rint(get_spacing(volume) / spacing * voxels_XxYxZxC.shape[:3]))
    if shape.prod() > MAX_VOXELS:
        raise InputError(f"{name} would have over 2**31 voxels at a spacing of {list(spacing)}")
    # Resampling makes a temporary copy of one channel.
    result_bytes = int(shape.prod()) * (channel_count + 1) * FLOAT32_BYTES
    limits.validate_memory(name, voxels_XxYxZxC.nbytes + result_bytes)
    result = np.empty((*shape.astype(int), channel_count), np.float32)
    for index in range(channel_count):
        channel = result[..., index]
        channel[...] = resample_voxels(voxels_XxYxZxC[..., index], channel.shape, LINEAR)
        _normalize_channel(channel, intensity)
    return result


def restore_geometry(mask: np.ndarray, volume: Nifti1Image) -> Nifti1Image:
    """Converts a mask in the model's geometry to a NIfTI image that is aligned with `volume`."""
    ras_shape = np.array(volume.shape[:3])[_get_ras_axis_order(volume)].tolist()
    ras = orientations.axcodes2ornt("RAS")
    ras_to_original = orientations.ornt_transform(ras, _get_orientation(volume))
    voxels = orientations.apply_orientation(
        resample_voxels(mask, ras_shape, NEAREST), ras_to_original
    )
    restored = Nifti1Image(voxels, volume.affine, volume.header, dtype=np.uint8)
    # With the scan's display range, a viewer would show all labels as one colour.
    restored.header["cal_min"] = 0
    restored.header["cal_max"] = 0
    return restored


def _normalize_channel(channel: np.ndarray, intensity: Sequence[float]) -> None:
    """Clips and standardizes `channel` in place, as `preprocess_volume` describes."""
    if intensity:
        low, high, mean, std = intensity
        np.clip(channel, low, high, out=channel)
    else:
        mean = channel.mean()
        std = channel.std()
    channel -= mean
    channel /= std or 1


def _get_orientation(volume: Nifti1Image) -> np.ndarray:
    """Returns, for each stored axis, the nearest RAS axis and its direction (1 or -1)."""
    return orientations.io_orientation(volume.affine)


def _get_ras_axis_order(volume: Nifti1Image) -> np.ndarray:
    """Returns the index of the stored axis that corresponds to each RAS axis."""
    return np.argsort(_get_orientation(volume)[:, 0])
