"""Finds, preprocesses and caches pairs of a scan and its segmentation mask.

Two directory layouts are supported:

- The Medical Segmentation Decathlon's: imagesTr/NAME.nii.gz, with labelsTr/NAME.nii.gz.
- KiTS19's: NAME/imaging.nii.gz, with NAME/segmentation.nii.gz.
"""

import collections
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import nibabel
import numpy as np
from nibabel import Nifti1Image

from crossbeam.data import file_hashes, files, formats
from crossbeam.data.prefetch import prefetch
from crossbeam.data.volume import nifti
from crossbeam.data.volume.volume_cache import CachedVolume, VolumeArrays
from crossbeam.errors import InputError
from crossbeam.storage import disk_cache, hub, paths
from crossbeam.storage.content_hash import hash_json

log = logging.getLogger(__name__)

CACHE_VERSION = 2  # Part of each cache key. Increment it if the same files give other voxels.
FOREGROUND_SAMPLES_PER_LABEL = 1000  # The voxels that are recorded as centres for patches.
PREPROCESSING_THREADS = 2  # Each volume can take gigabytes.
LOG_INTERVAL_CASES = 20
# With at least this many cases, a label that occurs in only one is not inferred to be a class.
MIN_CASES_FOR_OUTLIERS = 10


class Case(NamedTuple):
    """The paths of a scan and of its mask, and the name of the pair."""

    image: str
    mask: str
    name: str


class PreparedCase(NamedTuple):
    """A case whose preprocessed arrays are in the cache. Loading one verifies its checksum."""

    case: Case
    cached_volume: CachedVolume
    source_hashes: dict[str, str]  # The content hashes of the two files, by path.
    labels: list[int]  # The values in the mask.
    content_hash: str  # Of the preprocessed image, so it is equal for duplicates.

    def load_image(self) -> np.ndarray:
        """Returns the normalized float32 voxels, with channels last."""
        return self.cached_volume.load_array("image")

    def load_mask(self) -> np.ndarray:
        """Returns the uint8 label of each voxel."""
        return self.cached_volume.load_array("mask")

    def load_foreground_indices(self) -> np.ndarray:
        """Returns flat indices into the mask, equally many for each nonzero label."""
        return self.cached_volume.load_array("places")


def find_cases(patterns: Sequence[str]) -> list[Case]:
    """Returns the cases in the directories, files or globs `patterns`.

    Raises:
        InputError: A pattern has no scans, a scan has no mask, or a volume is in no case.
    """
    all_cases = []
    for pattern in patterns:
        volume_files = _list_volume_files(pattern)
        cases = [_pair_with_mask(file) for file in volume_files if _is_scan_file(file)]
        if not cases:
            raise InputError(f"{pattern} has no imagesTr/NAME.nii.gz, and no CASE/imaging.nii.gz")
        paired_files = {
            formats.strip_compression_suffix(file)
            for case in cases
            for file in (case.image, case.mask)
        }
        for file in volume_files:
            if formats.strip_compression_suffix(file) not in paired_files:
                raise InputError(f"{file} is neither a volume with a mask nor the mask of one")
        all_cases += cases
    log.info("Found %s volumes in %s.", f"{len(all_cases):,}", ", ".join(patterns))
    return all_cases


def read_spacing_and_channels(cases: Sequence[Case]) -> tuple[list[float], int]:
    """Returns the scans' median voxel spacing, and the first scan's number of channels."""
    spacings = []
    channel_counts = []
    for case in cases:
        with nifti.open_volume(case.image) as volume:
            spacings.append(nifti.get_spacing(volume))
            channel_counts.append(_get_channel_count(volume))
    return np.median(spacings, axis=0).round(4).tolist(), channel_counts[0]


def prepare_cases(
    cases: Sequence[Case], spacing: Sequence[float], intensity: Sequence[float]
) -> list[PreparedCase]:
    """Resamples and normalizes each case that is not cached, and returns all the cases.

    `spacing` is the target voxel size. `intensity` holds the clipping bounds, the mean and the
    standard deviation, as in `nifti.preprocess_volume`.

    Raises:
        InputError: A file is unreadable, or a mask does not match its scan.
    """

    def prepare_case(index: int) -> PreparedCase:
        case = cases[index]
        source_hashes = file_hashes.hash_files([case.image, case.mask])
        key = hash_json([CACHE_VERSION, list(source_hashes.values()), spacing, intensity])

        def compute_arrays() -> VolumeArrays:
            level = logging.INFO if index % LOG_INTERVAL_CASES == 0 else logging.DEBUG
            log.log(level, "Preparing volume %d of %d.", index + 1, len(cases))
            return _preprocess_case(case, spacing, intensity)

        summary_file = disk_cache.get_cache_directory("volumes") / f"{key}.json"
        cached_volume = CachedVolume(summary_file, compute_arrays)
        return PreparedCase(
            case=case,
            cached_volume=cached_volume,
            source_hashes=source_hashes,
            labels=cached_volume.summary["labels"],
            content_hash=cached_volume.summary["checksums"]["image"],
        )

    return list(prefetch(prepare_case, range(len(cases)), workers=PREPROCESSING_THREADS))


def find_label_names(prepared_cases: Sequence[PreparedCase]) -> dict[int, str]:
    """Returns the name of each label, by ascending value. 0 is "background" by default.

    The names are those in the data set's dataset.json. Without one, the labels are the consecutive
    values from 1 that occur in the masks, and each is named by its value.
    """
    dataset_root = prepared_cases[0].case.image.rsplit("/", 2)[0]
    label_names = _read_label_names(dataset_root) or _infer_label_names(prepared_cases)
    return dict(sorted(({0: "background"} | label_names).items()))


def validate_cases(
    prepared_cases: Sequence[PreparedCase], label_names: Mapping[int, str], channel_count: int
) -> None:
    """Raises InputError for an unknown label, another channel count, or no foreground label."""
    for prepared in prepared_cases:
        unknown_labels = set(prepared.labels) - set(label_names)
        if unknown_labels:
            raise InputError(
                f"{prepared.case.mask} has the unknown label {min(unknown_labels)}; the labels are "
                f"{', '.join(map(str, label_names))}, "
                "unless the training data's dataset.json lists others"
            )
        actual_count = prepared.cached_volume.summary["channels"]
        if actual_count != channel_count:
            raise InputError(
                f"{prepared.case.image} has {actual_count} channels, not {channel_count}"
            )
    if len(label_names) < 2:
        raise InputError("every training mask is empty")


def _list_volume_files(pattern: str) -> list[str]:
    root = paths.resolve(pattern)
    training_directories = [f"{root}/imagesTr", f"{root}/labelsTr"]
    search_paths = [pattern]
    if files.is_directory(training_directories[0]):
        # The Decathlon's other directories contain only test volumes, which have no masks.
        search_paths = list(filter(files.is_directory, training_directories))
    volume_files = []
    for path in search_paths:
        volume_files += files.expand_paths([path], ["volume"], "NIfTI volumes")
    return volume_files


def _get_stem(path: str) -> str:
    """Returns the lowercase file name without its suffixes: "a" for "data/A.nii.gz"."""
    return os.path.splitext(formats.strip_compression_suffix(os.path.basename(path)))[0].lower()


def _is_scan_file(path: str) -> bool:
    directory_name = os.path.basename(os.path.dirname(path))
    return directory_name.startswith("images") or _get_stem(path) == "imaging"


def _pair_with_mask(image_path: str) -> Case:
    """Returns the case of a scan. Its mask may have another compression than the scan."""
    root, directory_name, file_name = image_path.rsplit("/", 2)
    if _get_stem(image_path) == "imaging":
        case_name = directory_name
        mask_path = f"{root}/{directory_name}/segmentation.nii"
    else:
        case_name = _get_stem(image_path)
        mask_directory = f"{root}/{directory_name.replace('images', 'labels')}"
        mask_path = f"{mask_directory}/{formats.strip_compression_suffix(file_name)}"
    for suffix in (*formats.COMPRESSIONS, ""):
        if paths.resolve(mask_path + suffix).exists():
            return Case(image_path, mask_path + suffix, case_name)
    raise InputError(f"{image_path} has no mask; expected {mask_path}.gz")


def _get_channel_count(volume: Nifti1Image) -> int:
    return volume.shape[3] if len(volume.shape) > 3 else 1


def _preprocess_case(
    case: Case, spacing: Sequence[float], intensity: Sequence[float]
) -> VolumeArrays:
    """Returns the normalized scan, its mask on the same grid, and foreground patch centres."""
    with nifti.open_volume(case.image) as scan:
        image = nifti.preprocess_volume(scan, case.image, spacing, intensity)
    with nifti.open_volume(case.mask) as mask_volume:
        _validate_mask_geometry(mask_volume, scan, case.mask)
        mask_values = nifti.read_ras_voxels(mask_volume)[..., 0]
    labels = _parse_labels(np.unique(mask_values), case.mask)
    mask = mask_values.round().astype(np.uint8)
    mask = nifti.resample_voxels(mask, image.shape[:3], nifti.NEAREST)
    return VolumeArrays(image, np.ascontiguousarray(mask), _sample_foreground_indices(mask), labels)


def _validate_mask_geometry(mask: Nifti1Image, scan: Nifti1Image, mask_path: str) -> None:
    """Raises InputError unless `mask` has one channel on the voxel grid of `scan`."""
    mask_axes = "".join(nibabel.aff2axcodes(mask.affine))
    scan_axes = "".join(nibabel.aff2axcodes(scan.affine))
    if mask.shape[:3] != scan.shape[:3] or _get_channel_count(mask) != 1 or mask_axes != scan_axes:
        raise InputError(
            f"{mask_path} has shape {mask.shape} and axes {mask_axes}, "
            f"but its volume has {scan.shape} and {scan_axes}"
        )
    corners = itertools.product(*((0, side) for side in scan.shape[:3]))
    homogeneous_corners = [[*corner, 1] for corner in corners]
    displacements = homogeneous_corners @ (mask.affine - scan.affine).T
    max_distance = np.linalg.norm(displacements, axis=1).max()
    if max_distance > nifti.get_spacing(scan).min() / 2:
        raise InputError(
            f"{mask_path} lies up to {max_distance:.3g} mm from its volume, according to their "
            "affines; resample it"
        )


def _parse_labels(values: np.ndarray, mask_path: str) -> list[int]:
    """Rounds mask `values` to sorted, distinct labels. Raises InputError unless each is a uint8."""
    is_valid = np.abs(values - np.clip(values, 0, 255).round()) < 0.01
    if not is_valid.all():
        raise InputError(
            f"{mask_path} has the label {values[~is_valid][0]:g}; "
            "labels must be integers from 0 to 255"
        )
    return sorted(set(map(round, values.tolist())))


def _sample_foreground_indices(mask: np.ndarray) -> np.ndarray:
    """Returns `FOREGROUND_SAMPLES_PER_LABEL` flat indices for each nonzero label in `mask`."""
    rng = np.random.default_rng(0)
    samples = [
        rng.choice(np.flatnonzero(mask == label), FOREGROUND_SAMPLES_PER_LABEL)
        for label in np.unique(mask)
        if label != 0
    ]
    return np.array(samples, np.int64).ravel()


def _read_label_names(dataset_root: str) -> dict[int, str]:
    """Returns the names in dataset.json by label value, or {} if there are none."""
    entries = (hub.fetch_json(dataset_root, "dataset.json") or {}).get("labels", {})
    label_names = {}
    try:
        for key, value in entries.items():
            if key.isdecimal():  # The Decathlon maps values to names.
                label_names[int(key)] = value
            else:  # nnU-Net maps names to values.
                label_names[int(value)] = key
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            f'{dataset_root}/dataset.json needs labels such as {{"1": "liver"}}'
        ) from None
    return label_names


def _infer_label_names(prepared_cases: Sequence[PreparedCase]) -> dict[int, str]:
    """Returns {1: "1", 2: "2", ...}, up to the first label that too few masks contain."""
    case_counts = collections.Counter(
        label for prepared in prepared_cases for label in prepared.labels
    )
    # A value in only one of many masks is more likely an annotation error than a class.
    min_case_count = 2 if len(prepared_cases) >= MIN_CASES_FOR_OUTLIERS else 1
    label_names = {}
    label = 1
    while case_counts[label] >= min_case_count:
        label_names[label] = str(label)
        label += 1
    return label_names
