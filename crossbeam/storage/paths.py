"""File operations that work on local, gs:// and s3:// paths. Some also read hf://datasets/ paths.

Prefer these to epath's own methods, which can mistake an I/O error for a missing file.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec
from etils import epath

from crossbeam.errors import InputError
from crossbeam.storage.outages import detect_outage

PathLike = str | os.PathLike[str]

HUB_DATASET_PREFIX = "hf://datasets/"
BUCKET_PROTOCOLS = {"gs://": "gcs", "s3://": "s3"}  # fsspec's protocol for each URL prefix.
# The module prefixes of the storage clients, by which their exceptions are recognized.
CLIENT_PACKAGES = (
    "google.",
    "gcsfs",
    "s3fs",
    "botocore",
    "aiobotocore",
    "huggingface_hub",
    "httpx",
)
COPY_BUFFER_BYTES = 2**24


def resolve(path: PathLike) -> epath.Path:
    """Returns an absolute local path, or a bucket's URL after configuring the bucket's clients.

    Raises:
        InputError: `path` is a URL with a scheme other than gs:// or s3://.
    """
    text = os.fspath(path)
    scheme_match = re.match(r"[A-Za-z][\w+.-]*://", text)
    if not scheme_match:
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    scheme = scheme_match[0]
    if scheme not in BUCKET_PROTOCOLS:
        raise InputError(
            f"{text}: {scheme} is not supported here; use a local path, gs:// or s3://"
        )
    _configure_bucket_clients(BUCKET_PROTOCOLS[scheme])
    return epath.Path(text)


def _configure_bucket_clients(protocol: str) -> None:
    """Sets defaults for fsspec, epath and TensorStore. The user's own values take precedence."""
    # Other processes write to the same directories, so a cached listing would be stale.
    fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)
    # These retries outlast an outage of a minute or two, as Google's clients do by default.
    retry_config = {"retries": {"max_attempts": 10, "mode": "standard"}}
    fsspec.config.conf.setdefault("s3", {}).setdefault("config_kwargs", retry_config)
    # Otherwise epath would use TensorFlow's client wherever TensorFlow is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    # TensorStore retries a stalled request only if these are set, and JAX sets them only on TPUs.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "256")


def resolve_data_path(path: PathLike) -> str:
    """Returns `resolve(path)` as a string, but also accepts a data set on the Hugging Face hub."""
    text = os.fspath(path)
    if text.startswith(HUB_DATASET_PREFIX):
        return text.rstrip("/")
    return os.fspath(resolve(text))


def is_remote(path: PathLike) -> bool:
    """Returns whether `path` is in a bucket or in a data set on the hub."""
    return os.fspath(path).startswith((*BUCKET_PROTOCOLS, HUB_DATASET_PREFIX))


def get_filesystem(path: PathLike) -> fsspec.AbstractFileSystem:
    """Returns the fsspec file system for a remote `path`."""
    if os.fspath(path).startswith(HUB_DATASET_PREFIX):
        from huggingface_hub import HfFileSystem  # Slow to import.

        return HfFileSystem()
    scheme = os.fspath(resolve(path)).partition("://")[0]
    return fsspec.filesystem(BUCKET_PROTOCOLS[f"{scheme}://"])


@contextlib.contextmanager
def translate_storage_errors(path: PathLike) -> Iterator[None]:
    """Converts the exceptions of storage clients, in a block that accesses `path`.

    Raises:
        StorageOutageError: The storage is temporarily unreachable.
        InputError: Access is denied, or the client reports another permanent error.
    """
    try:
        with detect_outage(path):
            yield
    except Exception as error:
        is_client_error = type(error).__module__.startswith(CLIENT_PACKAGES)
        # fsspec and TensorStore report some responses as plain built-in exceptions.
        is_generic_remote_error = is_remote(path) and type(error) in (OSError, ValueError)
        if is_client_error or is_generic_remote_error or isinstance(error, PermissionError):
            reason = str(error).partition("\n")[0]
            raise InputError(f"can't reach {path}: {reason}") from error
        raise


def exists(path: str) -> bool:
    """Returns whether a file or a directory exists, locally, in a bucket or on the hub."""
    if path.startswith(HUB_DATASET_PREFIX):
        return bool(get_filesystem(path).exists(path))
    return resolve(path).exists()


def get_size(file: epath.Path) -> int | None:
    """Returns the size of `file` in bytes, or None only if it doesn't exist.

    epath's `exists` returns False on an I/O error, and its local `stat` fails on a file whose owner
    has no user name.
    """
    try:
        with detect_outage(file):
            return file.stat().length if is_remote(file) else os.stat(file).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def get_modification_time(url: PathLike) -> float:
    """Returns the Unix time at which a bucket's object was written. epath returns 0 for S3."""
    return float(get_filesystem(url).modified(os.fspath(url)).timestamp())


def list_directory(directory: epath.Path) -> list[epath.Path]:
    """Returns the entries of `directory`. A missing one has none, as in a bucket."""
    try:
        with detect_outage(directory):
            return [child for child in directory.iterdir() if child != directory]
    except (FileNotFoundError, NotADirectoryError):
        return []


def list_file_sizes(directory: PathLike) -> dict[str, int]:
    """Returns the size of every file under `directory`, recursively, by relative path."""
    if is_remote(directory):
        root = os.fspath(directory).partition("://")[2]
        with detect_outage(directory):
            objects = get_filesystem(directory).find(root, detail=True)
        return {
            name[len(root) + 1 :]: int(info["size"])
            for name, info in objects.items()
            if not name.endswith("/")
        }
    sizes: dict[str, int] = {}
    # os.walk would silently skip a directory that it can't read.
    for child in list_directory(epath.Path(directory)):
        if child.is_dir():
            for name, size in list_file_sizes(child).items():
                sizes[f"{child.name}/{name}"] = size
        else:
            with contextlib.suppress(FileNotFoundError):  # A writer has just renamed or pruned it.
                sizes[child.name] = os.stat(child).st_size
    return sizes


def open_bytes(path: PathLike) -> IO[bytes]:
    """Opens a file for reading without an epath, which costs as much as decoding a small image."""
    if is_remote(path):
        return get_filesystem(path).open(os.fspath(path), "rb")
    return open(path, "rb")


def read_if_exists(path: epath.Path) -> bytes | None:
    """Returns the content of `path`, or None if there is no such file."""
    with (
        translate_storage_errors(path),
        contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError),
    ):
        return path.read_bytes()
    return None


def read_range(path: str, start: int, size: int) -> bytes:
    """Returns up to `size` bytes from offset `start`, in one request and with no read-ahead."""
    if is_remote(path):
        return _read_remote_range(path, start, size)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)


def _read_remote_range(url: str, start: int, size: int) -> bytes:
    if not size:
        return b""
    options = {"cache_type": "none"} if url.startswith(HUB_DATASET_PREFIX) else {}
    with translate_storage_errors(url):
        try:
            return get_filesystem(url).cat_file(url, start=start, end=start + size, **options)
        except OSError as error:
            if "not satisfiable" in str(error):  # S3's response to a range past the end.
                return b""
            raise


def make_parent_directory(path: epath.Path) -> None:
    """Creates the directories above a local `path`. A bucket needs none."""
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def open_atomic_writer(path: PathLike) -> Iterator[IO[bytes]]:
    """Yields a stream whose content replaces `path` if the block completes.

    After an exception or a crash, `path` holds either all of the new content or the old content.
    """
    if is_remote(path):
        # A stream to a bucket commits its partial content when it closes, even after an exception.
        with tempfile.NamedTemporaryFile() as staging_file:
            yield staging_file.file
            staging_file.flush()
            with detect_outage(path):
                get_filesystem(path).put_file(staging_file.name, os.fspath(path))
        return
    partial_path = Path(f"{os.fspath(path)}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(path: PathLike) -> None:
    """Removes the temporary files that killed calls of `open_atomic_writer(path)` left."""
    if is_remote(path):
        return
    for partial_path in Path(path).parent.glob(f"{Path(path).name}.*.partial"):
        partial_path.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replaces `path` with `content`. The parent directory must exist."""
    with open_atomic_writer(path) as stream:
        stream.write(content)


def write_file(path: epath.Path, content: bytes) -> None:
    """Creates the parent directory of `path`, and atomically writes `content` to it."""
    make_parent_directory(path)
    write_atomically(path, content)


def copy_atomically(source: PathLike, destination: PathLike) -> None:
    """Replaces `destination` with a copy of `source`. Either may be in a bucket."""
    with epath.Path(source).open("rb") as reader, open_atomic_writer(destination) as writer:
        shutil.copyfileobj(reader, writer, COPY_BUFFER_BYTES)


def fsync_directory(directory: epath.Path) -> None:
    """Makes a local `directory`, its contents and its entry in its parent survive a power loss."""
    if is_remote(directory):
        return
    for path in [*Path(directory).rglob("*"), directory, directory.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems can't sync a directory.
                raise
        finally:
            os.close(descriptor)


def move_directory(source: epath.Path, destination: epath.Path) -> None:
    """Renames a local directory. In a bucket, it copies each object and deletes the originals."""
    if not is_remote(source):
        make_parent_directory(destination)
        source.rename(destination)
        return
    for name in list_file_sizes(source):
        (source / name).copy(destination / name)
    source.rmtree()
