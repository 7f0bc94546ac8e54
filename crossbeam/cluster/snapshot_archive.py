"""Packs a project's files into a content-addressed archive, and unpacks it inside a job."""

import base64
import contextlib
import io
import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from crossbeam.errors import InputError
from crossbeam.storage import paths, snapshots

# Vertex allows 100,000 characters in a command, and Linux 131,072 in one argument.
MAX_INLINE_LENGTH = 60_000
ROOT_PLACEHOLDER = "@project"  # In `Job.data_overrides`, this stands for the unpacked directory.


class SnapshotSpec(TypedDict, total=False):
    """Tells a job where its snapshot is and how to run from it. The keys are in the job's JSON.

    Attributes:
        archive: The path of the zip file.
        imports: The directories to add to PYTHONPATH, relative to the snapshot.
        folder: The job's working directory, relative to the snapshot. If it is empty, the job does
            not change its directory.
        origin: The absolute path of the project on the launcher's machine.
        links: The files and directories that are not in the archive, relative to the snapshot.
            Each becomes a symbolic link into `origin`.
        inline: The archive in base64. It is present only if the launcher cannot write `archive`.
    """

    archive: str
    imports: list[str]
    folder: str
    origin: str
    links: list[str]
    inline: str


def pack_archive(contents: Mapping[str, bytes], root: Path) -> bytes:
    """Returns a zip file of `contents`, which is byte-identical for equal files.

    Args:
        contents: The content of each file, by its path relative to `root`.
        root: The directory of the original files, from which their executable bits are read.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(contents.items()):
            mode = 0o755 if os.access(root / name, os.X_OK) else 0o644
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def encode_inline(archive: bytes) -> str:
    """Returns `archive` as the text of `SnapshotSpec.inline`.

    Raises:
        InputError: The text is too long for a command line.
    """
    text = base64.b64encode(archive).decode()
    if len(text) > MAX_INLINE_LENGTH:
        raise InputError(
            f"the workdir is not writable from this machine, and the project is too large to embed "
            f"in the job ({len(text):,} characters; the limit is {MAX_INLINE_LENGTH:,}); mount the "
            "volume at the same path, or use a bucket"
        )
    return text


def store_archive(archive: bytes, path: str) -> None:
    """Writes `archive` to `path`, unless an intact copy is there."""
    target = paths.resolve(path)
    with paths.translate_storage_errors(path):
        if paths.get_size(target) != len(archive) or target.read_bytes() != archive:
            paths.make_parent_directory(target)
            paths.write_atomically(target, archive)


def unpack_snapshot(snapshot: SnapshotSpec) -> Path:
    """Unpacks and verifies the snapshot, creates its links, and returns its root directory."""
    if "inline" in snapshot:
        store_archive(base64.b64decode(snapshot["inline"]), snapshot["archive"])
    directory = snapshots.unpack_archive(paths.resolve(snapshot["archive"]))
    # Python has no checksum for the bytecode that an earlier job cached.
    for bytecode_directory in list(directory.rglob("__pycache__")):
        shutil.rmtree(bytecode_directory, ignore_errors=True)
    for name in snapshot["links"]:
        with contextlib.suppress(FileExistsError):
            (directory / name).symlink_to(Path(snapshot["origin"], name))
    return directory
