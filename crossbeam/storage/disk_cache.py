"""The directory for files that can be recomputed, and its optional copy on shared storage.

The local cache is `$CROSSBEAM_CACHE`, by default `~/.cache/crossbeam`. `$CROSSBEAM_SHARED_CACHE`
may name a bucket or a shared directory, so that machines with ephemeral disks reuse the files.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from etils import epath

from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.outages import detect_outage

# Backup tools, and crossbeam's own data readers, skip a directory that holds this file.
TAG_FILE = "CACHEDIR.TAG"
TAG_CONTENT = "Signature: 8a477f597d28d172789f06886806bc55\n"


def get_cache_root() -> Path:
    """Returns the absolute path of the local cache, which may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "crossbeam")
    return Path(os.environ.get("CROSSBEAM_CACHE") or default).expanduser().absolute()


def get_cache_directory(name: str) -> Path:
    """Returns the cache's subdirectory `name`, after creating it if necessary."""
    directory = get_cache_root() / name
    tag_path = directory / TAG_FILE
    if not tag_path.exists():
        with translate_cache_errors():
            directory.mkdir(parents=True, exist_ok=True)
            tag_path.write_text(TAG_CONTENT)
    return directory


@contextlib.contextmanager
def translate_cache_errors() -> Iterator[None]:
    """Raises the result of `convert_cache_error` in place of an `OSError` about the cache."""
    try:
        yield
    except OSError as error:
        if cache_error := convert_cache_error(error):
            raise cache_error from error
        raise


def convert_cache_error(error: OSError) -> InputError | None:
    """Returns an error that names CROSSBEAM_CACHE, or None if `error` is about another path."""
    failed_path = Path(str(error.filename))
    root = get_cache_root()
    if failed_path.is_relative_to(root) or root.is_relative_to(failed_path):
        return InputError(
            f"can't write to the cache, {root}: {error.strerror}; set CROSSBEAM_CACHE"
        )
    return None


@contextlib.contextmanager
def sync_shared_cache(*files: Path) -> Iterator[None]:
    """Fetches `files` from the shared cache before the block, or publishes them after it.

    The block must create the files if they are still missing. The last of `files` marks the set as
    complete, so it is copied last. Nothing is copied if `$CROSSBEAM_SHARED_CACHE` is unset.
    """
    shared_paths = _get_shared_paths(files)
    marker_file = files[-1]
    with detect_outage("CROSSBEAM_SHARED_CACHE"):
        is_published = bool(shared_paths) and paths.get_size(shared_paths[marker_file]) is not None
        if is_published and not marker_file.exists():
            try:
                for file in files:
                    paths.copy_atomically(shared_paths[file], file)
            except FileNotFoundError:  # The block then creates all the files again.
                is_published = False
    yield
    if not is_published and marker_file.exists():
        publish_to_shared_cache(*files)


def publish_to_shared_cache(*files: Path) -> None:
    """Copies `files` to `$CROSSBEAM_SHARED_CACHE`, if it is set, replacing any earlier copies."""
    for file, shared_path in _get_shared_paths(files).items():
        paths.make_parent_directory(shared_path)
        paths.copy_atomically(file, shared_path)


def remove_cache_files(*files: Path) -> None:
    """Removes corrupt `files` from the local and the shared cache, the last one first."""
    for file in [*reversed(files), *reversed(_get_shared_paths(files).values())]:
        file.unlink(missing_ok=True)


def _get_shared_paths(files: Sequence[Path]) -> dict[Path, epath.Path]:
    """Returns each file's path in the shared cache, or an empty dict if there is no such cache."""
    shared_root = os.environ.get("CROSSBEAM_SHARED_CACHE")
    if not shared_root:
        return {}
    return {file: paths.resolve(shared_root) / file.parent.name / file.name for file in files}
