"""Adapters for random-access data sources, and the fingerprints that detect a changed source."""

import bisect
import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from crossbeam.data import sampler
from crossbeam.data.read_hashes import CheckedReader
from crossbeam.errors import InputError
from crossbeam.storage.content_hash import hash_arrays, hash_json
from crossbeam.workload import Example, Source

FINGERPRINT_SAMPLE_COUNT = 16
PROBE_SECONDS = 1.0

# The identity of a source, which checkpoints store as JSON. Its keys are:
#   content: A hash that changes with the examples.
#   files: The hash of each file by path, to name the file that changed. It may be empty.
#   holdout: Present and True if the examples were held out of `data.train`.
#   trained: If present, how much of an evaluation source was trained on, by unit.
# A user's source may add other keys.
type Fingerprint = dict[str, Any]


class ConcatSource:
    """The concatenation of several sources.

    Attributes:
        parts: The sources.
        names: A name for each part, or none. Evaluation reports each named part separately.
        starts: The index of the first example of each part, followed by the total length.
    """

    def __init__(self, parts: Sequence[Source], names: Sequence[str] = ()) -> None:
        self.parts = parts
        self.names = names
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Example:
        part_index = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part_index][index - self.starts[part_index]]

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The length of each example. Raises AttributeError unless every part has `lengths`."""
        return [length for part in self.parts for length in part.lengths]  # type: ignore[attr-defined]

    @property
    def remote(self) -> bool:
        """Whether reading an example of any part takes a network request."""
        return any(getattr(part, "remote", False) for part in self.parts)

    @property
    def fingerprint(self) -> Fingerprint:
        """The combination of the parts' fingerprints."""
        part_fingerprints = [compute_fingerprint(part) for part in self.parts]
        file_hashes: dict[str, str] = {}
        trained_counts = collections.Counter[str]()
        for part_fingerprint in part_fingerprints:
            file_hashes.update(part_fingerprint["files"])
            trained_counts.update(part_fingerprint.get("trained", {}))
        content_hash = hash_json([fingerprint["content"] for fingerprint in part_fingerprints])
        combined: Fingerprint = {"content": content_hash, "files": file_hashes}
        if any(fingerprint.get("holdout") for fingerprint in part_fingerprints):
            combined["holdout"] = True
        if trained_counts:
            combined["trained"] = dict(trained_counts)
        return combined


class SubsampledSource:
    """A subset of `count` evenly spaced examples of `source`."""

    def __init__(self, source: Source, count: int) -> None:
        self.source = source
        self.count = count
        self.remote = getattr(source, "remote", False)
        full_fingerprint = compute_fingerprint(source)
        self.fingerprint = full_fingerprint | {"content": f"{full_fingerprint['content']}/{count}"}
        if hasattr(source, "lengths"):
            self.lengths = [source.lengths[self._get_source_index(i)] for i in range(count)]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        return self.source[self._get_source_index(index)]

    def _get_source_index(self, index: int) -> int:
        # Indexing a range resolves a negative index, and raises the IndexError that ends iteration.
        return range(self.count)[index] * len(self.source) // self.count


@dataclasses.dataclass
class ListSource:
    """A source that converts an item of a sequence to an example whenever it is indexed.

    Attributes:
        items: One item for each example, of the type that `create_example` takes.
        fingerprint: The identity of the examples.
        create_example: Converts an item. By default, the item is the example.
        remote: Whether `create_example` makes a network request.
        checked_readers: The readers behind `create_example` whose read hashes the run stores.
    """

    items: Sequence[Any]
    fingerprint: Fingerprint
    create_example: Callable[[Any], Example] = lambda item: item
    remote: bool = False
    checked_readers: Sequence[CheckedReader] = ()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Example:
        return self.create_example(self.items[index])


class ColumnSource:
    """A source over a dict of arrays, whose example `i` is the dict of each array's row `i`."""

    def __init__(self, columns: Mapping[str, ArrayLike]) -> None:
        """Raises InputError if a column is ragged, or if the columns differ in length."""
        try:
            self.columns = {name: np.asarray(column) for name, column in columns.items()}
        except ValueError:
            raise InputError(
                "the rows of a column differ in shape; return a list of examples, "
                "and pad or crop them in transform()"
            ) from None
        row_counts = {name: len(column) for name, column in self.columns.items()}
        if len(set(row_counts.values())) != 1:
            raise InputError(
                "every array in a dict of arrays needs one row for each example, "
                f"but the row counts are {row_counts}"
            )

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {name: column[index] for name, column in self.columns.items()}

    @property
    def fingerprint(self) -> Fingerprint:
        """The hash of all rows of all columns."""
        return compute_fingerprint(list(self.columns.values()))


def compute_fingerprint(source: Source) -> Fingerprint:
    """Returns the `fingerprint` attribute of `source`, or else a hash of its examples.

    A list, tuple or array is hashed in full. For any other source, only the length and
    `FINGERPRINT_SAMPLE_COUNT` evenly spaced examples are; `compute_probe_hashes` covers more.
    """
    declared_fingerprint = getattr(source, "fingerprint", None)
    if isinstance(declared_fingerprint, dict):
        return declared_fingerprint
    if declared_fingerprint is not None:
        return {"content": str(declared_fingerprint), "files": {}}
    size = len(source)
    if isinstance(source, list | tuple | np.ndarray):
        examples = source
    else:
        interval_count = FINGERPRINT_SAMPLE_COUNT - 1
        indices = {(size - 1) * i // interval_count for i in range(FINGERPRINT_SAMPLE_COUNT)}
        examples = [source[index] for index in sorted(indices)]
    return {"content": hash_arrays([size, *jax.tree.leaves(examples)]), "files": {}}


def is_sampled(source: Source) -> bool:
    """Returns whether `compute_fingerprint` reads only a sample of the examples of `source`."""
    return not (hasattr(source, "fingerprint") or isinstance(source, list | tuple | np.ndarray))


def compute_probe_hashes(source: Source) -> tuple[list[str], bool]:
    """Hashes growing groups of examples in a fixed shuffled order, for up to `PROBE_SECONDS`.

    The number of groups depends on the speed of the machine, so callers compare only the common
    prefix of two results.

    Returns:
        The hash of each group, and whether these hashes and the fingerprint cover every example.
    """
    if not is_sampled(source):
        return [], True
    size = len(source)
    deadline = time.monotonic() + PROBE_SECONDS
    group_hashes = []
    start = 0
    while start < size and time.monotonic() < deadline:
        stop = min(size, start + max(FINGERPRINT_SAMPLE_COUNT, start // 4))
        examples = [source[sampler.permute_index(i, size, seed=0)] for i in range(start, stop)]
        group_hashes.append(hash_arrays(jax.tree.leaves(examples)))
        start = stop
    return group_hashes, start == size
