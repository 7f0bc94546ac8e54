"""Routes each rank's log messages to the console and to its log file."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
from rich.console import Console
from rich.logging import RichHandler

from crossbeam.runtime.process_setup import is_notebook

package_logger = logging.getLogger("crossbeam")


def ranks(*target_ranks: int) -> dict[str, tuple[int, ...]]:
    """Returns the `extra` of a log call that limits its message to `target_ranks`.

    The message reaches the log files and the consoles of those ranks only:

        log.info("Loaded the shard.", extra=ranks(0, 3))
    """
    return {"ranks": target_ranks}


@contextlib.contextmanager
def log_to_console(level: str) -> Iterator[None]:
    """Prints crossbeam's messages of at least `level` inside the block.

    Rank 0 prints all of them. Other ranks print only errors, and messages that name them in
    `ranks`.
    """
    handler: logging.Handler = logging.StreamHandler(sys.stdout if is_notebook() else sys.stderr)
    if jax.process_index():
        handler.addFilter(
            lambda record: record.levelno >= logging.ERROR or hasattr(record, "ranks")
        )
    elif not is_notebook():
        console = Console(stderr=True)
        if console.is_terminal:
            handler = RichHandler(
                console=console, show_path=False, show_level=False, log_time_format="%X"
            )
    handler.setFormatter(_ConsoleFormatter())
    previous_level = package_logger.level
    package_logger.setLevel(level.upper())
    try:
        with _attach_handler(handler, package_logger.name):
            yield
    finally:
        package_logger.setLevel(previous_level)


def log_to_file(directory: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which messages are appended to `directory`/logs/rank_N.log.

    The file also receives what Orbax and Grain log through absl, which is too verbose for the
    console.
    """
    log_directory = directory / "logs"
    log_directory.mkdir(parents=True, exist_ok=True)
    handler = _QuietFileHandler(log_directory / f"rank_{jax.process_index()}.log", encoding="utf-8")
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(filename)s:%(lineno)d %(message)s")
    )
    return _attach_handler(handler, package_logger.name, "absl")


def get_terminal_console() -> Console | None:
    """Returns the Rich console of `log_to_console`, or None if it isn't writing to a terminal."""
    for handler in package_logger.handlers:
        if isinstance(handler, RichHandler):
            return handler.console
    return None


@contextlib.contextmanager
def _attach_handler(handler: logging.Handler, *logger_names: str) -> Iterator[None]:
    """Adds `handler` to the named loggers inside the block, and disables their propagation."""
    rank = jax.process_index()
    loggers = list(map(logging.getLogger, logger_names))
    handler.addFilter(lambda record: rank in getattr(record, "ranks", [rank]))
    previous_propagation = {logger: logger.propagate for logger in loggers}
    for logger in loggers:
        logger.addHandler(handler)
        logger.propagate = False
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = previous_propagation[logger]
        with contextlib.suppress(OSError):
            handler.close()


class _ConsoleFormatter(logging.Formatter):
    """With several hosts, prefixes the rank and the call site, except to rank 0's non-errors."""

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if jax.process_count() > 1 and (record.levelno >= logging.ERROR or jax.process_index()):
            return f"[rank {jax.process_index()}, {record.filename}:{record.lineno}] {message}"
        return message


class _QuietFileHandler(logging.FileHandler):
    """A file handler that ignores write errors."""

    def handleError(self, record: logging.LogRecord) -> None:
        """Does nothing: a full disk is reported once, by the failing save, not for every line."""
