"""A table's rows as tokenized training and evaluation examples, with a disk cache.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from crossbeam.data import file_hashes, files, formats
from crossbeam.data.sources import ConcatSource, Fingerprint
from crossbeam.data.splits import DatasetSplit, FileHashes, ItemGroup, SplitConfig
from crossbeam.data.tabular import example_cache, row_keys, text_rows
from crossbeam.data.tabular.example_cache import Arrays
from crossbeam.data.tabular.padded_examples import PaddedSource, TokenExample, pad_example
from crossbeam.data.tabular.table_reader import Row
from crossbeam.data.text import length_buckets
from crossbeam.errors import InputError
from crossbeam.interop.hf.pretrained_metadata import SOURCE_DIGESTS_ASSET, TOKEN_ROWS_ASSET
from crossbeam.storage.content_hash import hash_arrays
from crossbeam.workloads.parts.text_processor import TextProcessor

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

PADDING_ASSET = "padding.json"  # The minimum padded length for each batch layout.
REFERENCE_SCORES_ASSET = "reference.json"  # DPO's reference log-probabilities.
# A run writes these after it has built its examples, so they are not a part of the cache key.
DERIVED_ASSETS = (
    PADDING_ASSET,
    "init_from.json",
    REFERENCE_SCORES_ASSET,
    SOURCE_DIGESTS_ASSET,
    TOKEN_ROWS_ASSET,
)
MIN_CACHED_BYTES = 2**18  # Reading a smaller table takes negligible time.

# Returns the unpadded examples of some rows, and the number of texts that it truncated.
type ExampleBuilder = Callable[[Sequence[Row]], tuple[list[TokenExample], int]]


class TabularDataset:
    """Reads, splits, tokenizes and pads the tables in `data.train` and `data.eval`.

    Nothing is read until a source is requested.
    """

    def __init__(
        self,
        text_processor: TextProcessor,
        read_rows: Callable[[Any], Iterable[Row]],
        create_examples: ExampleBuilder,
        *,
        has_labels: bool,
        is_cacheable: bool = True,
        sequences_per_example: int = 1,
    ) -> None:
        """Stores the workload's callbacks.

        Args:
            text_processor: The workload's tokenizer, config and assets.
            read_rows: Returns the location and the cells of each row in a file.
            create_examples: Tokenizes rows.
            has_labels: Whether a row's last cell is a label. Rows that differ only in that cell
                are duplicates, which never fall on both sides of the holdout split.
            is_cacheable: Whether the examples depend only on the files, the `data` settings and
                the assets.
            sequences_per_example: How many sequences of `data.seq_len` an example concatenates.
        """
        self.text_processor = text_processor
        self.config = text_processor.config
        self.assets = text_processor.assets
        self._read_rows = read_rows
        self._create_examples = create_examples
        self._has_labels = has_labels
        self._sequences_per_example = sequences_per_example
        # The examples of a user's subclass may depend on anything.
        self._uses_cache = is_cacheable and isinstance(self.config.workload, str)

    @functools.cached_property
    def split(self) -> DatasetSplit[Row]:
        """The division of the rows into training and evaluation rows."""
        return DatasetSplit[Row](
            SplitConfig.from_config(self.config),
            self.assets,
            self._read_tables,
            self._compute_keys,
            self._build_source,
            version_1_keys=functools.partial(
                self._compute_keys, compute_key=row_keys.compute_version_1_key
            ),
        )

    @property
    def max_length(self) -> int:
        """The length to which a source pads its examples."""
        return self._sequences_per_example * self.config.data.seq_len

    @functools.cached_property
    def training_sources(self) -> list[PaddedSource]:
        """A source for each entry of `data.weights`. They are built only once."""
        sources = self._load_sources("training", self.split.create_training_sources)

        def get_bucket(lengths: np.ndarray) -> int:
            return length_buckets.round_up_to_bucket(int(lengths.max()), self.max_length)

        self.store_min_padded_length("length", sources, get_bucket)
        return sources

    def load_eval_source(self) -> PaddedSource | None:
        """Returns the rows of `data.eval` or else the holdout, or None if there are none."""

        def create_sources() -> list[Any]:
            source = self.split.create_eval_source()
            return [] if source is None else [source]

        sources = self._load_sources("held-out", create_sources)
        return sources[0] if sources else None

    def create_source(
        self, examples: Sequence[TokenExample], fingerprint: Fingerprint
    ) -> PaddedSource:
        """Returns a source that pads the unpadded `examples` to `max_length` as they are read."""
        return PaddedSource(
            examples, fingerprint, lambda example: pad_example(example, self.max_length)
        )

    def store_min_padded_length(
        self,
        key: str,
        sources: Sequence[PaddedSource],
        get_bucket: Callable[[np.ndarray], int],
        texts_per_row: int = 1,
    ) -> None:
        """Chooses the length below which more padding costs less than compiling another shape.

        The first choice is stored in the assets, so that batch shapes are the same after a resume.

        Args:
            key: The name of the batch layout in padding.json.
            sources: The training sources.
            get_bucket: Returns the padded length of a batch whose texts have the given lengths.
            texts_per_row: How many texts share a row in this layout.
        """
        min_lengths = self.assets.read_json(PADDING_ASSET) or {}
        if key in min_lengths:
            return
        min_length = 0
        if lengths := ConcatSource(sources).lengths:
            # Each layer has about 12 * width**2 parameters, and each costs 6 FLOPs in training.
            flops_per_token = 72 * self.config.model.layers * self.config.model.width**2
            min_length = length_buckets.choose_min_padded_length(
                lengths, self.config.batch_size, get_bucket, flops_per_token, texts_per_row
            )
        self.assets.write_json(PADDING_ASSET, min_lengths | {key: min_length})

    def get_min_padded_length(self, key: str) -> int:
        """Returns the length that `store_min_padded_length` chose for `key`, or else 0."""
        min_lengths = self.assets.read_json(PADDING_ASSET) or {}
        return int(min_lengths.get(key, 0))

    def get_padded_length(self, lengths: np.ndarray) -> int:
        """Returns the length of a training or evaluation batch whose examples have `lengths`."""
        length = max(int(lengths.max()), self.get_min_padded_length("length"))
        return length_buckets.round_up_to_bucket(length, self.max_length)

    def load_or_compute_summary(self, compute_summary: Callable[[], object]) -> Any:
        """Returns `compute_summary()`, a function of the training rows, through the disk cache.

        A workload has one such cache entry. The value is converted to and from JSON.
        """
        summary, _ = self._load_or_compute("task", lambda: (compute_summary(), {}))
        return summary

    def warn_if_truncated(self, truncated_count: int, row_count: int, split_name: str) -> None:
        """Logs a warning if `truncated_count` is not 0."""
        if truncated_count:
            log.warning(
                "%d texts in %d %s rows were truncated to %d tokens.",
                truncated_count,
                row_count,
                split_name,
                self.config.data.seq_len,
            )

    def predict_rows(
        self,
        inputs: Any,
        columns: Sequence[str],
        predict_texts: Callable[[list[list[str]]], "pd.DataFrame"],
    ) -> Any:
        """Applies `predict_texts` to the rows of a prediction's `inputs`.

        Args:
            inputs: One row as a string or a tuple, or many in a form that `read_text_rows` takes.
            columns: The columns that hold the texts.
            predict_texts: Returns a DataFrame with a row for each list of texts.

        Returns:
            For one row, the first cell of its result. For many, the DataFrame, with a row of NaN
            for each blank input row.
        """
        is_single_row = isinstance(inputs, str | tuple)
        rows = text_rows.read_text_rows(
            [inputs] if is_single_row else inputs, columns, self.config.data.header
        )
        nonblank_indices = [index for index, texts in enumerate(rows) if texts]
        if not nonblank_indices:
            raise InputError(f"{inputs} holds no rows")
        predictions = predict_texts([rows[index] for index in nonblank_indices])
        if is_single_row:
            return predictions.iloc[:, 0].tolist()[0]
        return predictions.set_axis(nonblank_indices).reindex(range(len(rows)))

    def _load_sources(
        self, purpose: str, create_sources: Callable[[], list[Any]]
    ) -> list[PaddedSource]:
        """Returns `create_sources()`, through the disk cache if the examples are cacheable."""
        if not self._uses_cache:
            return create_sources()

        def create_flattened_sources() -> tuple[list[Fingerprint], Arrays]:
            sources = create_sources()
            arrays = {
                f"{index} {name}": array
                for index, source in enumerate(sources)
                for name, array in example_cache.flatten_examples(source.items).items()
            }
            return [source.fingerprint for source in sources], arrays

        fingerprints, arrays = self._load_or_compute(purpose, create_flattened_sources)
        sources = []
        for index, fingerprint in enumerate(fingerprints):
            prefix = f"{index} "
            source_arrays = {
                name.removeprefix(prefix): array
                for name, array in arrays.items()
                if name.startswith(prefix)
            }
            examples = example_cache.FlattenedExamples(source_arrays)
            sources.append(self.create_source(examples, fingerprint))
        return sources

    def _load_or_compute(
        self, purpose: str, compute: Callable[[], tuple[Any, Arrays]]
    ) -> tuple[Any, Arrays]:
        """Returns `compute()`, through the disk cache if the tables are large enough to benefit."""
        path_groups = self._list_input_files(purpose)
        total_bytes = sum(
            size
            for paths in path_groups
            for _, size, *_ in file_hashes.get_file_stamps(list(map(str, paths)))
        )
        if not self._uses_cache or total_bytes < MIN_CACHED_BYTES:
            return compute()
        _ = self.text_processor.tokenizer  # Loading it adds assets, which are in the cache key.
        hash_groups = [file_hashes.hash_files(paths) for paths in path_groups]

        def compute_and_validate() -> tuple[Any, Arrays]:
            result = compute()
            for hashes in hash_groups:
                file_hashes.validate_unchanged(hashes)
            return result

        cache_key = [purpose, self.config.workload, repr(self.config.data), hash_groups]
        return example_cache.load_or_compute(
            cache_key, self.assets, compute_and_validate, ignored_assets=DERIVED_ASSETS
        )

    def _list_input_files(self, purpose: str) -> list[list[Any]]:
        """Returns the files on which the cache entry for `purpose` depends, grouped by source."""
        data_config = self.config.data
        if data_config.eval and purpose == "held-out":
            pattern_groups = [files.parse_paths(data_config.eval)]
        else:
            pattern_groups = [*files.group_paths_by_source(data_config.train, data_config.weights)]
            if data_config.eval and purpose == "training":  # Its rows are excluded from training.
                pattern_groups.append(files.parse_paths(data_config.eval))
        return [_expand_tables(patterns) for patterns in pattern_groups]

    def _read_tables(self, patterns: Sequence[str]) -> ItemGroup:
        paths = _expand_tables(patterns)
        hashes = file_hashes.hash_files(paths)
        rows = [row for path in paths for row in self._read_rows(path)]
        description = ", ".join(patterns)
        if not rows:
            raise InputError(f"{description} holds no rows")
        log.info(
            "Found %s file(s) and %s rows in %s.", f"{len(paths):,}", f"{len(rows):,}", description
        )
        return ItemGroup(rows, hashes)

    def _compute_keys(
        self,
        rows: Sequence[Row],
        compute_key: Callable[[Sequence[object]], str] = row_keys.compute_key,
    ) -> list[str]:
        """Returns a key for each row, which is equal for duplicates."""
        return [compute_key(cells[:-1] if self._has_labels else cells) for _, cells in rows]

    def _build_source(
        self, rows: Sequence[Row], hashes: FileHashes, split_name: str
    ) -> PaddedSource:
        """Tokenizes `rows`, which came from the files in `hashes`."""
        examples, truncated_count = self._create_examples(rows) if rows else ([], 0)
        self.warn_if_truncated(truncated_count, len(rows), split_name)
        content_hash = hash_arrays(value for example in examples for value in example.values())
        token_count = sum(example["tokens"].size for example in examples)
        log.info("The %s rows hold %s tokens.", split_name, f"{token_count:,}")
        return self.create_source(examples, {"content": content_hash, "files": hashes})


def _expand_tables(patterns: Sequence[str]) -> list[Any]:
    return files.expand_paths(patterns, formats.TABLE_FORMATS, "a table")
