"""Supervised fine-tuning (SFT) on the assistant turns of conversations."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from crossbeam.config import Config, Data
from crossbeam.data import row_packing
from crossbeam.data.chat import conversations, layout_detection
from crossbeam.data.chat.conversation_encoding import ChatExample, get_required_length
from crossbeam.data.chat.conversations import CHAT_COLUMNS_ASSET
from crossbeam.data.chat.layout_detection import ChatColumnsConfig
from crossbeam.data.tabular.padded_examples import TokenExample, pad_example
from crossbeam.data.tabular.table_reader import Row
from crossbeam.data.tabular.unread_columns import log_unread_columns
from crossbeam.data.text import lm_examples
from crossbeam.models.language_model import LanguageModel
from crossbeam.storage.paths import PathLike
from crossbeam.workload import Batch, Source, Terms
from crossbeam.workloads.parts import sequence_length
from crossbeam.workloads.parts.causal_lm import CausalLmWorkload
from crossbeam.workloads.parts.tabular_dataset import TabularDataset

log = logging.getLogger(__name__)

# Up to this length, `data.seq_len` grows to keep a conversation's examples in one row.
MAX_PREFERRED_LENGTH = 2048


class ChatSftWorkload(CausalLmWorkload):
    """Trains on assistant turns, with several conversations packed into each row.

    A conversation gives several examples if the chat template renders its earlier turns differently
    once more turns follow.
    """

    def __init__(self, config: Config, assets: Mapping[str, bytes]) -> None:
        super().__init__(config, assets)
        self.dataset = TabularDataset(
            self.text_processor, self.read_rows, self.create_examples, has_labels=False
        )
        self._encoded_by_location: dict[str, list[ChatExample]] = {}
        self._logged_columns: set[str] = set()

    def read_rows(self, path: PathLike) -> Iterator[Row]:
        """Yields the conversation in each row of a file, and logs the columns that it ignores."""
        columns = self.assets.read_json(CHAT_COLUMNS_ASSET)
        columns_config = ChatColumnsConfig.from_config(self.config)
        ignored_columns = self.config.data.ignored_columns.split(",")
        for location, row in layout_detection.read_any_layout(path, columns):
            cells = conversations.drop_columns(row, ignored_columns)
            conversation, layout = layout_detection.parse_row(
                cells, columns, columns_config, location
            )
            read_columns = conversations.get_read_columns(layout)
            non_null_columns = [name for name, cell in cells.items() if cell is not None]
            log_unread_columns(path, non_null_columns, read_columns, self._logged_columns)
            yield location, [conversation]

    def encode_rows(self, rows: Sequence[Row]) -> list[list[ChatExample]]:
        """Returns each conversation's untruncated examples. A row is rendered only once."""
        pending = {
            location: conversation
            for location, (conversation,) in rows
            if location not in self._encoded_by_location
        }
        encoded = self.text_processor.template.encode_conversations(pending.items())
        self._encoded_by_location.update(zip(pending, encoded, strict=True))
        return [self._encoded_by_location[location] for location, _ in rows]

    def fit_seq_len(self) -> None:
        """Increases the default `data.seq_len` to hold the longest conversation."""

        def compute_lengths(rows: Sequence[Row]) -> list[int]:
            return list(map(_get_preferred_length, self.encode_rows(rows)))

        self.text_processor.store_template()
        sequence_length.fit_seq_len(self.dataset, Data.seq_len, compute_lengths)

    def create_examples(self, rows: Sequence[Row]) -> tuple[list[TokenExample], int]:
        """Returns the packed rows, and the number of conversations that were truncated."""
        seq_len = self.config.data.seq_len
        example_groups = []
        omitted_locations = []
        truncated = []
        for (location, _), chat_examples in zip(rows, self.encode_rows(rows), strict=True):
            required_length = get_required_length(chat_examples)
            if required_length > seq_len:
                truncated.append((required_length, location))
            if examples := _truncate_examples(chat_examples, seq_len):
                example_groups.append(examples)
            else:
                omitted_locations.append(location)
        if truncated:
            required_length, location = max(truncated)
            log.warning("%s needs data.seq_len=%d, so it is truncated.", location, required_length)
        if omitted_locations:
            log.warning(
                "%d conversations, such as %s, have no trained turn within data.seq_len=%d, "
                "so are left out.",
                len(omitted_locations),
                omitted_locations[0],
                seq_len,
            )
        packed_rows = _pack_conversations(example_groups, seq_len)
        log.info(
            "%d conversations give %d examples, which fill %d rows of %d tokens.",
            len(example_groups),
            sum(map(len, example_groups)),
            len(packed_rows),
            seq_len,
        )
        return packed_rows, len(truncated)

    def mixture(self) -> Sequence[Source]:
        self.text_processor.store_template()
        return self.dataset.training_sources

    def eval_data(self) -> Source | None:
        self.text_processor.store_template()
        source = self.dataset.load_eval_source()
        # All conversations may be omitted. That is an error only if the user named the data.
        return source if source or self.config.data.eval else None

    def loss(self, model: LanguageModel, batch: Batch) -> Terms:
        return self.compute_next_token_terms(
            model, batch["tokens"], batch["targets"], batch["documents"]
        )

    def typical_example(self) -> TokenExample:
        example = dict.fromkeys(["tokens", "targets", "documents"], np.zeros(1))
        return pad_example(example, self.config.data.seq_len)


def _get_preferred_length(examples: Sequence[ChatExample]) -> int:
    """Returns the row length that holds all of a conversation's `examples`, or else the longest."""
    total_length = sum(len(example.tokens) - 1 for example in examples)
    return max(get_required_length(examples), min(total_length, MAX_PREFERRED_LENGTH))


def _truncate_examples(examples: Sequence[ChatExample], seq_len: int) -> list[TokenExample]:
    """Returns the first `seq_len` positions of each example that has a target among them."""
    return [
        lm_examples.make_shifted_example(tokens[: seq_len + 1], is_target[: seq_len + 1])
        for tokens, is_target in examples
        if is_target[1 : seq_len + 1].any()
    ]


def _pack_conversations(
    example_groups: Sequence[Sequence[TokenExample]], seq_len: int
) -> list[TokenExample]:
    """Packs examples into rows. A conversation that fits in a row is not split across steps."""
    units: list[Sequence[TokenExample]] = []
    for group in example_groups:
        if _count_tokens(group) <= seq_len:
            units.append(group)
        else:
            units += [[example] for example in group]
    packed_rows = []
    for unit_indices in row_packing.pack_rows(list(map(_count_tokens, units)), seq_len):
        examples = [example for index in unit_indices for example in units[index]]
        packed_rows.append(lm_examples.concatenate_examples(examples))
    return packed_rows


def _count_tokens(examples: Sequence[TokenExample]) -> int:
    return sum(len(example["tokens"]) for example in examples)
