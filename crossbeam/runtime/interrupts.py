"""Turns SIGTERM, SIGINT (Ctrl-C) and SIGHUP (a closed terminal) into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_STDOUT_AND_STDERR = (1, 2)


def get_stop_signals() -> list[signal.Signals]:
    """Returns SIGTERM, and also SIGHUP unless it is ignored, as it is under nohup."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, signal.SIGHUP]


def handle_hangup(signal_number: int) -> None:
    """After SIGHUP, redirects stdout and stderr to the null device if writing to them fails."""
    if signal_number != signal.SIGHUP:
        return
    for descriptor in _STDOUT_AND_STDERR:
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], bool]]:
    """Records the stop signals and SIGINT inside the block, instead of acting on them.

    A second SIGINT raises `KeyboardInterrupt`. Outside the main thread, which alone may set signal
    handlers, nothing is deferred.

    Yields:
        A function that returns whether a signal has been received.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _: FrameType | None) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        handle_hangup(signal_number)
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (*get_stop_signals(), signal.SIGINT):
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield lambda: bool(received_signals)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
