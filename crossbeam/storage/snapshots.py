"""Unpacks and verifies the project snapshots that `launch` stores, and finds them after a move.

`.projects/` holds `HASH.zip`, its unpacked copy `HASH/`, and `HASH.manifest`, which has the hash
of each file. The unpacked copy of an archive in a bucket is in the cache.
"""

import dataclasses
import io
import logging
import os
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from etils import epath

from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache, paths
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.storage.content_hash import compute_sha256, hash_stream

log = logging.getLogger(__name__)

DIRECTORY_NAME = ".projects"
CACHE_NAME = "projects"
# An absolute path of an unpacked copy, at the start of an entry of a comma-separated setting.
# `prefix` is the literal part of what follows, which may be a glob pattern.
UNPACKED_PATH = re.compile(
    r"(?<![^,= ])(?P<parent>(?:/(?:(?![,=]\s*/).)*?)?/\.?projects)/(?P<hash>[0-9a-f]{20})"
    r"(?=/(?P<prefix>[^,*?\[]*)|,|$)"
)


def hash_archive(content: bytes) -> str:
    """Returns the name under which an archive with this `content` is stored."""
    return compute_sha256(content)[:20]


def unpack_archive(archive_path: epath.Path) -> Path:
    """Returns the directory of an intact unpacked copy, after making or repairing it.

    Raises:
        InputError: The copy needs the archive, and the archive is missing or corrupt.
    """
    is_remote = paths.is_remote(archive_path)
    parent = disk_cache.get_cache_directory(CACHE_NAME) if is_remote else Path(archive_path.parent)
    return _unpack_into(archive_path, parent / archive_path.stem)


def find_corrupt_files(workdir: paths.PathLike) -> list[str]:
    """Returns the path of each corrupt file in the `.projects/` of `workdir`. Writes nothing."""
    corrupt_paths = []
    for path in paths.list_directory(paths.resolve(workdir) / DIRECTORY_NAME):
        if path.suffix == ".zip" and hash_archive(path.read_bytes()) != path.stem:
            corrupt_paths.append(str(path))
        elif path.suffix == ".manifest":
            directory = Path(path).with_suffix("")
            manifest = checksummed_files.read_entry(Path(path))
            if manifest is None:
                corrupt_paths.append(str(path))
            elif directory.exists():
                mismatches = _find_mismatches(directory, manifest)
                corrupt_paths += [str(directory / name) for name in mismatches]
    return sorted(corrupt_paths)


def relocate_paths(setting: str, workdir: paths.PathLike) -> str:
    """Returns `setting` with each path into a snapshot pointing to an intact copy of it.

    The run in `workdir` may have been moved or copied since the paths were recorded. Nothing is
    written there: a snapshot that is corrupt or not unpacked is unpacked into the cache.
    """

    def relocate_match(match: re.Match[str]) -> str:
        run_directory = paths.resolve(workdir)
        # A sweep's units share the snapshot in their parent directory.
        parents = [run_directory / DIRECTORY_NAME, run_directory.parent / DIRECTORY_NAME]
        for parent in *parents, epath.Path(match["parent"]):
            if directory := _find_intact_copy(parent / f"{match['hash']}.zip", match["prefix"]):
                return str(directory)
        return match[0]

    return UNPACKED_PATH.sub(relocate_match, setting)


def relocate_metadata(metadata: CheckpointMetadata, workdir: paths.PathLike) -> CheckpointMetadata:
    """Returns `metadata` with `relocate_paths` applied to its settings and its config changes."""

    def relocate[T](value: T) -> T:
        if isinstance(value, str):
            return cast(T, relocate_paths(value, workdir))
        if isinstance(value, dict):
            return cast(T, {key: relocate(item) for key, item in value.items()})
        return value

    changes = [relocate(change) for change in metadata.config_changes]
    return dataclasses.replace(
        metadata, settings=relocate(metadata.settings), config_changes=changes
    )


def _find_intact_copy(archive_path: epath.Path, prefix: str | None) -> Path | None:
    """Returns a copy whose files under `prefix` are intact, or None if there is no snapshot."""
    directory = Path(archive_path).with_suffix("")
    is_unpacked = not paths.is_remote(archive_path) and directory.is_dir()
    manifest = checksummed_files.read_entry(_get_manifest_path(directory)) if is_unpacked else None
    with paths.translate_storage_errors(archive_path):
        has_archive = paths.get_size(archive_path) is not None
    if is_unpacked and manifest is None:
        if not has_archive:  # Only the run's data fingerprint can check this copy.
            return directory
        manifest = _compute_manifest(_open_archive(archive_path))
    if manifest is not None:
        used_files = {
            name: digest for name, digest in manifest.items() if name.startswith(prefix or "")
        }
        mismatches = _find_mismatches(directory, used_files)
        if not mismatches:
            return directory
        log.warning("%s is corrupt, and will be unpacked again.", directory / mismatches[0])
    elif not has_archive:
        return None
    return _unpack_into(
        archive_path, disk_cache.get_cache_directory(CACHE_NAME) / archive_path.stem
    )


def _unpack_into(archive_path: epath.Path, directory: Path) -> Path:
    """Makes `directory` an intact copy of the archive, unless it is one already, and returns it."""
    manifest = checksummed_files.read_entry(_get_manifest_path(directory))
    if manifest is not None and not _find_mismatches(directory, manifest):
        return directory
    archive = _open_archive(archive_path)
    manifest = _compute_manifest(archive)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        extracted = Path(temporary_directory, "extracted")
        for entry in archive.infolist():
            file_mode = entry.external_attr >> 16  # `extract` doesn't restore it.
            os.chmod(archive.extract(entry, extracted), file_mode)
        try:
            extracted.rename(directory)
        except OSError:
            if not directory.exists():
                raise
            # Other units may be running in this directory, so files are replaced one by one.
            for name in _find_mismatches(directory, manifest):
                log.warning("%s is corrupt, and will be unpacked again.", directory / name)
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (extracted / name).replace(directory / name)
    checksummed_files.write_entry(_get_manifest_path(directory), manifest)
    return directory


def _get_manifest_path(directory: Path) -> Path:
    return directory.with_suffix(".manifest")


def _open_archive(archive_path: epath.Path) -> zipfile.ZipFile:
    """Reads the archive into memory, and verifies it against the hash in its name."""
    remedy = "restore it from a copy, or launch again from the project"
    try:
        with paths.translate_storage_errors(archive_path):
            content = archive_path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"the project's snapshot {archive_path} is missing; {remedy}") from None
    if hash_archive(content) != archive_path.stem:
        raise InputError(f"the project's snapshot {archive_path} is corrupt; {remedy}")
    return zipfile.ZipFile(io.BytesIO(content))


def _compute_manifest(archive: zipfile.ZipFile) -> dict[str, str]:
    manifest = {}
    for name in archive.namelist():
        with archive.open(name) as stream:
            manifest[name] = hash_stream(stream)
    return manifest


def _find_mismatches(directory: Path, manifest: Mapping[str, str]) -> list[str]:
    """Returns the names in `manifest` whose files in `directory` are missing or differ."""
    mismatches = []
    for name, digest in manifest.items():
        try:
            with (directory / name).open("rb") as stream:
                is_intact = hash_stream(stream) == digest
        except FileNotFoundError:
            is_intact = False
        if not is_intact:
            mismatches.append(name)
    return mismatches
