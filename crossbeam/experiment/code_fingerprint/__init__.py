"""Identifies the user's code that a config reaches, so that a resume can detect an edit.

Each function is identified by its source, and each value that it can reach by its content.
Comments, docstrings, formatting and the source of installed libraries are excluded. So is
`get_config`, whose result is compared as settings.
"""

import contextlib
from collections.abc import Iterator, Mapping

from crossbeam.config import Config
from crossbeam.experiment.code_fingerprint.collector import FingerprintCollector
from crossbeam.experiment.code_fingerprint.stored_format import (
    FORMAT_ENTRY,
    Fingerprint,
    migrate_fingerprint,
)

# Maps an entry's name and its text after a run in this process to its text before that run.
_values_before_training: dict[tuple[str, str], str] = {}


def compute_fingerprint(config: Config) -> Fingerprint:
    """Returns a text for each user-defined function, class and value that `config` reaches.

    The result is keyed by name, and is empty if `config` refers to no user code.
    """
    collector = FingerprintCollector(config)
    values = {
        name: _values_before_training.get((name, text), text)
        for name, text in collector.values.items()
    }
    entries = collector.definitions | values
    return entries | FORMAT_ENTRY if entries else {}


def find_changes(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Returns the names of the entries that differ between two fingerprints.

    Adding or removing an entry changes the entry that refers to it, so only the names that both
    fingerprints have are compared.
    """
    stored = migrate_fingerprint(stored, current)
    return [name for name, text in current.items() if stored.get(name, text) != text]


@contextlib.contextmanager
def ignore_mutations(config: Config) -> Iterator[None]:
    """Excludes the mutations made inside the block from this process's later fingerprints.

    User code may append to a log or fill a cache during training. That must not count as an edit
    when the same process resumes the run.
    """
    initial_fingerprint = compute_fingerprint(config)
    try:
        yield
    finally:
        for name, text in FingerprintCollector(config).values.items():
            _values_before_training[name, text] = initial_fingerprint.get(name, text)
