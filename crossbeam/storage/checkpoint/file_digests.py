"""Digests of the files that Orbax writes for a checkpoint or a base.

Large data files are covered by the checksums of their arrays, so only their sizes are recorded.

An item is a named group of arrays: `weights`, `training` or `base`. The base holds a LoRA run's
frozen weights, and is stored once for all the checkpoints that share it.
"""

from etils import epath

from crossbeam.storage import paths
from crossbeam.storage.checkpoint.checkpoint_metadata import METADATA_FILE, CheckpointMetadata
from crossbeam.storage.content_hash import hash_json

DATA_DIRECTORY = "/d/"  # Where TensorStore's OCDBT format stores array data.
MAX_HASHED_DATA_BYTES = 2**16
HASH_LENGTH = 32  # A digest with fewer characters is a file size.
MAX_NAMED_FILES = 8  # In a message about an array that fails its checksum.


def compute_file_digests(directory: epath.Path) -> dict[str, str]:
    """Returns the hash of each file by relative path, or the size if it is a large data file."""
    digests = {}
    for name, size in paths.list_file_sizes(directory).items():
        if name.startswith(METADATA_FILE):
            continue
        if DATA_DIRECTORY in name and size > MAX_HASHED_DATA_BYTES:
            digests[name] = str(size)
        else:
            digests[name] = hash_json((directory / name).read_bytes().hex())
    return digests


def find_file_errors(directory: epath.Path, metadata: CheckpointMetadata) -> list[str]:
    """Returns a message for each file that `metadata` lists and that is altered or missing."""
    actual_digests = compute_file_digests(directory)
    errors = []
    for name, expected_digest in metadata.file_digests.items():
        if actual_digests.get(name) != expected_digest:
            status = "altered" if name in actual_digests else "missing"
            errors.append(f"{_get_relative_path(directory)}/{name} is {status}")
    return errors


def describe_data_files(directory: epath.Path, metadata: CheckpointMetadata, item: str) -> str:
    """Names, for an error message, the files of `item` that only the array checksums cover."""
    relative_path = _get_relative_path(directory)
    names = sorted(
        f"{relative_path}/{name}"
        for name, digest in metadata.file_digests.items()
        if name.startswith(f"{item}/") and len(digest) < HASH_LENGTH
    )
    if not 0 < len(names) <= MAX_NAMED_FILES:
        return f"a data file under {relative_path}/{item}"
    return " or ".join(names)


def _get_relative_path(directory: epath.Path) -> str:
    """Returns the path of a checkpoint or a base, relative to the run directory."""
    return f"{directory.parent.name}/{directory.name}"
