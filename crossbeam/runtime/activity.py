"""Distinguishes slow work from a stall, for code that doesn't report its progress."""

import contextlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

# Both are far above what the watchdog, the lease and JAX's heartbeats use in a stalled process.
MIN_CPU_FRACTION = 0.05
MIN_BYTES_PER_S = 2**15
# A polling wait creates new frames in these packages without making progress.
WAITING_PACKAGES = ("threading", "queue", "selectors", "concurrent", "asyncio")


class ActivitySample(NamedTuple):
    """The process's cumulative CPU time and I/O, and the observed thread's I/O and stack."""

    time_s: float
    cpu_s: float
    process_bytes: int
    thread_bytes: int
    # Frames are compared by identity, so a second call of a function differs from the first.
    stack: list[tuple[FrameType, int]]


class ActivityMonitor:
    """Observes, from another thread, the thread that created it and its process."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()
        self._thread_io_path = Path(f"/proc/self/task/{threading.get_native_id()}/io")
        self._previous: ActivitySample | None = None

    def reset(self) -> None:
        """Drops the last sample, whose frames would keep their local variables alive."""
        self._previous = None

    def detect_progress(self) -> bool:
        """Returns whether any work was done since the previous call; True for the first call."""
        previous = self._previous
        current = self._take_sample()
        self._previous = current
        if previous is None:
            return True
        elapsed_s = current.time_s - previous.time_s
        return (
            current.stack != previous.stack
            or current.thread_bytes != previous.thread_bytes
            or abs(current.cpu_s - previous.cpu_s) > MIN_CPU_FRACTION * elapsed_s
            or current.process_bytes - previous.process_bytes > MIN_BYTES_PER_S * elapsed_s
            # The process that holds the lock is filling a shared cache, under its own watchdog.
            or any(get_package(frame) == "filelock" for frame, _ in current.stack)
        )

    def _take_sample(self) -> ActivitySample:
        top_frame = sys._current_frames().get(self._thread_id)
        frames = traceback.walk_stack(top_frame) if top_frame else ()
        stack = [
            (frame, line) for frame, line in frames if get_package(frame) not in WAITING_PACKAGES
        ]
        children = psutil.Process().children(recursive=True)
        return ActivitySample(
            time_s=time.monotonic(),
            cpu_s=_measure_cpu_seconds(children),
            process_bytes=_measure_io_bytes(children),
            thread_bytes=_read_io_bytes(self._thread_io_path),
            stack=stack,
        )


def get_package(frame: FrameType) -> str:
    """Returns the top-level package of the code that `frame` runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _measure_cpu_seconds(children: list[psutil.Process]) -> float:
    """Returns the CPU time of this process and its descendants, minus the calling thread's."""
    times = os.times()
    total_s = time.process_time() - time.thread_time() + times.children_user + times.children_system
    for child in children:
        with contextlib.suppress(psutil.Error):
            # The user and system time of the child, and of its finished children.
            total_s += sum(child.cpu_times()[:4])
    return total_s


def _measure_io_bytes(children: list[psutil.Process]) -> int:
    """Returns the I/O of this process and its descendants, minus the calling thread's."""
    pids = [os.getpid(), *(child.pid for child in children)]
    total_bytes = sum(_read_io_bytes(Path(f"/proc/{pid}/io")) for pid in pids)
    return total_bytes - _read_io_bytes(Path("/proc/thread-self/io"))


def _read_io_bytes(path: Path) -> int:
    """Returns the bytes read and written according to `path`, or 0 where there is no /proc."""
    try:
        counters = dict(line.split(": ") for line in path.read_text().splitlines())
        return int(counters["rchar"]) + int(counters["wchar"])
    except (OSError, KeyError):
        return 0
