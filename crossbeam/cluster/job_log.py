"""Copies a container's output to the job's workdir, where it outlives the container."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from etils import epath

from crossbeam.storage import paths

UPLOAD_INTERVAL_S = 15
STDOUT_FD = 1
STDERR_FD = 2


class _LogWriter:
    """Appends to a log file. A file in a bucket is buffered, and rewritten periodically."""

    def __init__(self, path: epath.Path) -> None:
        paths.make_parent_directory(path)
        self._path = path
        self._is_remote = paths.is_remote(path)
        self._buffer = bytearray()
        if self._is_remote:
            self._buffer.extend(paths.read_if_exists(path) or b"")  # Earlier attempts' output.
        self._uploaded_size = len(self._buffer)

    def append(self, chunk: bytes) -> None:
        if self._is_remote:
            self._buffer.extend(chunk)
            return
        with contextlib.suppress(OSError), open(self._path, "ab") as log_file:
            log_file.write(chunk)

    def upload_until(self, finished: threading.Event) -> None:
        """Uploads new output every `UPLOAD_INTERVAL_S`, and once more when `finished` is set."""
        is_last_upload = False
        while not is_last_upload:
            is_last_upload = finished.wait(UPLOAD_INTERVAL_S)
            size = len(self._buffer)
            if size > self._uploaded_size:
                with contextlib.suppress(Exception):  # The scheduler's log has this output too.
                    paths.write_atomically(self._path, bytes(self._buffer))
                    self._uploaded_size = size


@contextlib.contextmanager
def copy_output_to(path: epath.Path) -> Iterator[None]:
    """Appends the stdout and stderr of this process and its children to the file at `path`.

    Both streams also continue to the original stderr.
    """
    writer = _LogWriter(path)
    pipe_read_fd, pipe_write_fd = os.pipe()
    original_fds = {fd: os.dup(fd) for fd in (STDOUT_FD, STDERR_FD)}
    finished = threading.Event()

    def copy_from_pipe() -> None:
        while chunk := os.read(pipe_read_fd, 2**16):
            os.write(original_fds[STDERR_FD], chunk)
            writer.append(chunk)

    copy_thread = threading.Thread(target=copy_from_pipe, daemon=True)
    upload_thread = threading.Thread(target=writer.upload_until, args=[finished], daemon=True)
    for fd in original_fds:
        os.dup2(pipe_write_fd, fd)
    os.close(pipe_write_fd)
    copy_thread.start()
    upload_thread.start()
    try:
        yield
    finally:
        sys.stdout.flush()
        for fd, original_fd in original_fds.items():
            os.dup2(original_fd, fd)
        copy_thread.join(timeout=5)
        finished.set()
        upload_thread.join(timeout=60)
