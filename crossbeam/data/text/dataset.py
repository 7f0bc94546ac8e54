"""Running text as training and evaluation windows. No document is on both sides.

A training record holds the hashes of one source that the weights were trained on. It is stored
among the run's assets, the small files in its directory. See `training_record`.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.data import files, training_record
from crossbeam.data.text import holdout_split, overlap_detection, source_loader
from crossbeam.data.text.holdout_split import MIN_EVAL_TOKENS, SourceSplit
from crossbeam.data.text.prepared_store import PreparedStore
from crossbeam.data.text.source_loader import TextSourceLoader
from crossbeam.data.text.token_sequences import TokenWindows
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.data.text.tokenization import Tokenizer
from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.assets import Assets

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextDatasetConfig(ComponentConfig):
    """The settings that select, tokenize and split running text."""

    train: str = from_setting("data.train")
    weights: tuple[float, ...] = from_setting("data.weights")
    eval: str = from_setting("data.eval")
    holdout: float = from_setting("data.holdout")
    text: str = from_setting("data.text")
    seq_len: int = from_setting("data.seq_len")
    store: str = from_setting("data.store")


class TextDataset:
    """The training sources and evaluation sets of a run on running text.

    With `data.eval`, text that the evaluation sets contain is removed from training. Without it,
    the end of each source is held out. In both cases, text that the run or an ancestor has trained
    on is removed from evaluation.
    """

    def __init__(
        self,
        config: TextDatasetConfig,
        assets: Assets,
        tokenizer: Tokenizer,
        prefix_ids: Sequence[int] = (),
        vocab_size: int = 0,
    ) -> None:
        """Reads nothing yet.

        Args:
            config: The files, and how to split them.
            assets: The run's assets, which hold its training records.
            tokenizer: The tokenizer for text files.
            prefix_ids: The tokens with which each document starts.
            vocab_size: The bound on the token ids in shards. With 0, it is the tokenizer's.
        """
        self._config = config
        self._assets = assets
        self._encoder = DocumentEncoder(tokenizer, config.text, prefix_ids)
        self._vocab_size = vocab_size or tokenizer.vocab_size

    def list_prepared_stores(self) -> list[PreparedStore]:
        """Returns the store that training looks for, for each evaluation set and source of text."""
        file_lists = [
            *self._eval_files.values(),
            *map(self._list_training_files, self._get_source_patterns()),
        ]
        return [
            PreparedStore(file_paths, self._encoder, self._config.store)
            for file_paths in file_lists
            if not source_loader.contains_shards(file_paths)
        ]

    def load_training_sources(self) -> list[TokenWindows]:
        """Returns the training text of each source, and adds its training record to the assets.

        Raises:
            InputError: A source is unreadable, too short, or contained in `data.eval`.
        """
        sources = [split.training for split in self._splits]
        record_builders = [
            (
                source.fingerprint["content"],
                functools.partial(overlap_detection.build_training_record, source),
            )
            for source in sources
        ]
        training_record.register_sources(self._assets, record_builders)
        digests = {digest for source in sources for digest in source.fingerprint["files"].values()}
        if self._unrecorded_files and digests.issuperset(self._unrecorded_files.values()):
            # The new records cover those files.
            self._assets.write_json(training_record.UNRECORDED_FILES_ASSET, {})
        return sources

    def load_eval_sources(self) -> list[TokenWindows]:
        """Returns each set of `data.eval`, or else each source's holdout, without trained text."""
        return self._eval_sets if self._config.eval else self._holdouts

    def _get_source_patterns(self) -> list[list[str]]:
        """Returns the entries of `data.train` that make up each source."""
        return files.group_paths_by_source(self._config.train, self._config.weights)

    @functools.cached_property
    def _eval_files(self) -> dict[str, list[str]]:
        """The files of each evaluation set, by the part of `data.eval` that names them."""
        if not self._config.eval:
            return {}
        settings = files.parse_eval_sets(self._config.eval).values() or [self._config.eval]
        return {
            setting: source_loader.list_text_files(files.parse_paths(setting))
            for setting in settings
        }

    def _list_training_files(self, patterns: Sequence[str]) -> list[str]:
        """Returns the files that `patterns` name and `data.eval` does not."""
        source_files = source_loader.list_text_files(patterns)
        eval_files = set().union(*self._eval_files.values())
        training_files = [file for file in source_files if file not in eval_files]
        if not training_files:
            raise training_record.build_source_overlap_error(self._config.eval, ", ".join(patterns))
        if len(training_files) < len(source_files):
            log.warning(
                "%d file(s) are also in data.eval, so are left out of training.",
                len(source_files) - len(training_files),
            )
        return training_files

    def _create_loader(self, file_paths: Sequence[str]) -> TextSourceLoader:
        return TextSourceLoader(file_paths, self._encoder, self._config.store, self._vocab_size)

    @functools.cached_property
    def _unfiltered_eval_sets(self) -> list[TokenWindows]:
        """The full text of each set of `data.eval`."""
        eval_sets = []
        for setting, file_paths in self._eval_files.items():
            text = self._create_loader(file_paths).load_windows(self._config.seq_len)
            _validate_and_log_size(text, [setting], MIN_EVAL_TOKENS)
            eval_sets.append(text)
        return eval_sets

    @functools.cached_property
    def _splits(self) -> list[SourceSplit]:
        """The training text and the holdout of each source. With `data.eval`, that is empty."""
        source_patterns = self._get_source_patterns()
        window_tokens = self._config.seq_len + 1
        if self._config.eval:
            sources = [
                self._load_source_without_eval_text(patterns, window_tokens)
                for patterns in source_patterns
            ]
            return [SourceSplit(source, source.select_range(0, 0)) for source in sources]
        fraction = self._config.holdout
        min_tokens = window_tokens + MIN_EVAL_TOKENS if fraction else window_tokens
        sources = [self._load_full_source(patterns, min_tokens) for patterns in source_patterns]
        return holdout_split.split_sources(sources, fraction, window_tokens, self._assets)

    def _load_full_source(self, patterns: Sequence[str], min_tokens: int) -> TokenWindows:
        loader = self._create_loader(self._list_training_files(patterns))
        source = loader.load_windows(self._config.seq_len)
        _validate_and_log_size(source, patterns, min_tokens)
        return source

    def _load_source_without_eval_text(
        self, patterns: Sequence[str], min_tokens: int
    ) -> TokenWindows:
        """Returns a source without the files, documents and passages that `data.eval` contains."""
        source_name = ", ".join(patterns)
        loader = self._create_loader(self._list_training_files(patterns))
        eval_digests: dict[str, str] = {}
        for eval_set in self._unfiltered_eval_sets:
            eval_digests |= eval_set.fingerprint["files"]
        duplicate_files = loader.find_duplicate_files(eval_digests)
        if len(duplicate_files) == len(loader.file_digests):
            raise training_record.build_source_overlap_error(self._config.eval, source_name)
        source = loader.load_windows(self._config.seq_len, duplicate_files)
        _validate_and_log_size(source, patterns, min_tokens)
        # The range selects everything, but stored fingerprints include it.
        remainder = source.select_range(0, len(source.tokens))
        remainder = overlap_detection.remove_shared_documents(remainder, self._unfiltered_eval_sets)
        for eval_set in self._unfiltered_eval_sets:
            remainder, _ = overlap_detection.remove_shared_passages(remainder, eval_set)
        if len(remainder.tokens) < min_tokens:
            raise training_record.build_source_overlap_error(self._config.eval, source_name)
        if duplicate_files or len(remainder.tokens) < len(source.tokens):
            document_count, _ = overlap_detection.count_affected_documents(source, remainder)
            log.warning(
                "%d file(s) and %s tokens of %d other document(s) are also in data.eval, "
                "so are left out of training.",
                len(duplicate_files),
                f"{len(source.tokens) - len(remainder.tokens):,}",
                document_count,
            )
        if source.checked_readers:
            log.info(
                "%s is over 1 GiB, so is compared with data.eval by whole shards.", source_name
            )
        return remainder

    def _list_earlier_records(self) -> list[str]:
        """Returns the training records of the sources that the run no longer has."""
        current_records = training_record.list_current_records(self._assets)
        all_records = training_record.list_records(self._assets)
        return [name for name in all_records if name not in current_records]

    @functools.cached_property
    def _eval_sets(self) -> list[TokenWindows]:
        """Each set of `data.eval`, without trained text."""
        if training_record.COUNT_ONLY_ASSET in self._assets:
            records = training_record.list_records(self._assets)
        else:
            # The passages that the current sources share with these sets are not trained on.
            records = self._list_earlier_records()
        return [
            self._remove_trained_text(eval_set, setting, [], records)
            for setting, eval_set in zip(self._eval_files, self._unfiltered_eval_sets, strict=True)
        ]

    @functools.cached_property
    def _holdouts(self) -> list[TokenWindows]:
        """The holdout of each source that has any text left after trained text is removed."""
        if not self._config.holdout:
            return []
        self.load_training_sources()
        current_records = training_record.list_current_records(self._assets)
        earlier_records = self._list_earlier_records()
        holdouts = []
        for source_record, (training, holdout) in zip(current_records, self._splits, strict=True):
            if len(holdout.tokens) < MIN_EVAL_TOKENS or self._has_unrecorded_files(holdout):
                continue
            long_passage_records = [name for name in current_records if name != source_record]
            remainder, _ = overlap_detection.remove_shared_passages(training, holdout)
            if remainder is not training:  # The source repeats passages of its holdout.
                long_passage_records.append(source_record)
            text = self._remove_trained_text(holdout, "", earlier_records, long_passage_records)
            if len(text.tokens) >= MIN_EVAL_TOKENS:
                fingerprint = text.fingerprint | {"holdout": True}
                holdouts.append(dataclasses.replace(text, fingerprint=fingerprint))
        return holdouts

    @property
    def _unrecorded_files(self) -> dict[str, str]:
        return self._assets.read_json(training_record.UNRECORDED_FILES_ASSET) or {}

    def _has_unrecorded_files(self, holdout: TokenWindows) -> bool:
        """Returns whether the holdout's source has a file of which any part may be trained on."""
        unrecorded_files = self._unrecorded_files
        unrecorded_digests = set(unrecorded_files.values())
        for file, digest in holdout.fingerprint["files"].items():
            if file in unrecorded_files or digest in unrecorded_digests:
                log.warning(
                    "An earlier release trained on %s and on files that have since changed, so "
                    "the end of its source is not scored; set data.eval.",
                    file,
                )
                return True
        return False

    def _remove_trained_text(
        self,
        text: TokenWindows,
        setting: str,
        any_passage_records: Sequence[str],
        long_passage_records: Sequence[str],
    ) -> TokenWindows:
        """Returns the evaluation `text` without the tokens that have been trained on.

        With `COUNT_ONLY_ASSET`, those tokens remain, and are counted in the fingerprint.

        Args:
            text: An evaluation set or a holdout.
            setting: The part of `data.eval` that names `text`, which is empty for a holdout.
            any_passage_records: As in `overlap_detection.find_trained_spans`.
            long_passage_records: As in `overlap_detection.find_trained_spans`.
        """
        starts, stops = overlap_detection.find_trained_spans(
            text, self._assets, any_passage_records, long_passage_records
        )
        remainder = text.remove_spans(starts, stops)
        if remainder is text:
            return text
        token_count = len(text.tokens) - len(remainder.tokens)
        document_count, total_count = overlap_detection.count_affected_documents(text, remainder)
        summary = (
            f"{token_count:,} of {len(text.tokens):,} tokens "
            f"({document_count:,} of {total_count:,} documents)"
        )
        if not setting:  # A mixture has a holdout for each source, so the message names one.
            summary += f" from {list(text.fingerprint['files'])[-1]}"
        has_remainder = len(remainder.tokens) >= MIN_EVAL_TOKENS
        training_record.report_overlap(self._assets, summary, setting, has_remainder)
        if training_record.COUNT_ONLY_ASSET not in self._assets:
            return remainder
        counts = {"documents": document_count, "tokens": token_count}
        return dataclasses.replace(text, fingerprint=text.fingerprint | {"trained": counts})


def _validate_and_log_size(text: TokenWindows, patterns: Sequence[str], min_tokens: int) -> None:
    """Logs the size of `text`, which was read from `patterns`.

    Raises:
        InputError: It has fewer than `min_tokens` tokens, or a pattern names an empty file.
    """
    file_digests = text.fingerprint["files"]
    source_name = ", ".join(patterns)
    token_count = len(text.tokens)
    if not token_count:
        raise InputError(f"{source_name} holds no text")
    for file in file_digests.keys() & set(map(paths.resolve_data_path, patterns)):
        if not paths.read_range(file, 0, 1):
            raise InputError(f"{file} is empty")
    if token_count < min_tokens:
        alternative = " or lower data.seq_len" if min_tokens > MIN_EVAL_TOKENS else ""
        raise InputError(
            f"{source_name} is too short: {token_count} tokens, where {min_tokens} are needed; "
            f"add more text{alternative}"
        )
    log.info(
        "Found %s file(s), %s document(s) and %s tokens in %s.",
        f"{len(file_digests):,}",
        f"{len(text.documents.hashes):,}",
        f"{token_count:,}",
        source_name,
    )
