"""Direct preference optimization (DPO). The reference model is the one that the run starts from.

A pair has two sides: the prompt with the chosen response, and the prompt with the rejected one.

Array names end in their shape: B batch, L length.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from crossbeam.config import Config
from crossbeam.data.chat import conversations, preference_pairs
from crossbeam.data.chat.conversation_encoding import ChatExample
from crossbeam.data.chat.conversations import CHAT_COLUMNS_ASSET, Conversation
from crossbeam.data.chat.message_parsing import is_messages
from crossbeam.data.tabular import table_header, text_rows
from crossbeam.data.tabular.padded_examples import TokenExample, crop_batch, pad_example
from crossbeam.data.tabular.table_reader import Row
from crossbeam.data.tabular.unread_columns import log_unread_columns
from crossbeam.data.text import lm_examples
from crossbeam.errors import InputError
from crossbeam.models.language_model import LanguageModel
from crossbeam.models.transformer.cost import TransformerCost
from crossbeam.storage.content_hash import hash_arrays
from crossbeam.storage.paths import PathLike
from crossbeam.workload import Batch, Source, Sum, Terms
from crossbeam.workloads.parts import lm_loss, sequence_length
from crossbeam.workloads.parts.causal_lm import CausalLmWorkload
from crossbeam.workloads.parts.tabular_dataset import REFERENCE_SCORES_ASSET, TabularDataset

log = logging.getLogger(__name__)

SIDES = ["chosen", "rejected"]
DEFAULT_SEQ_LEN = 512  # The `data.seq_len` of the lm_dpo recipe.

type EncodedPair = list[list[ChatExample]]  # The examples of each side.


class DpoWorkload(CausalLmWorkload):
    """Trains a model to prefer each prompt's chosen response to its rejected one.

    An example is one row with both sides. The chosen side's documents have even IDs, and the
    rejected side's have odd IDs. A side has several documents if the chat template renders its
    earlier turns differently once more turns follow.

    Attributes:
        reference_log_probs: The reference model's score of each side, by the example's hash.
    """

    inherits_chat_mode = True

    def __init__(self, config: Config, assets: Mapping[str, bytes]) -> None:
        super().__init__(config, assets)
        self.dataset = TabularDataset(
            self.text_processor,
            self.read_rows,
            self.create_examples,
            has_labels=True,
            sequences_per_example=2,
        )
        self.reference_log_probs: dict[str, list[float]] = (
            self.assets.read_json(REFERENCE_SCORES_ASSET) or {}
        )
        # By `is_chat`, which a later file can set, and then by the row's location.
        self._encoded_pairs: dict[bool, dict[str, EncodedPair]] = {False: {}, True: {}}
        self._logged_columns: set[str] = set()

    def get_columns(self) -> list[str]:
        """Returns the column names of the prompt, the chosen response and the rejected response."""
        data_config = self.config.data
        columns = text_rows.parse_column_names(data_config.text)
        if len(columns) != 3 or data_config.label:
            raise InputError(
                "lm_dpo takes data.text=PROMPT,CHOSEN,REJECTED, and no data.label; "
                f"got data.text={data_config.text!r} and data.label={data_config.label!r}"
            )
        return columns

    def read_rows(self, path: PathLike) -> Iterator[Row]:
        """Yields each row's prompt and its two sides, as texts or as complete conversations."""
        prompt_name, *side_columns = self.get_columns()
        ignored_columns = self.config.data.ignored_columns.split(",")
        for location, all_cells in conversations.read_rows(path, side_columns):
            row = conversations.drop_columns(all_cells, ignored_columns)
            prompt_column = preference_pairs.find_prompt_column(row, prompt_name, side_columns)
            cells = [row[name] for name in (prompt_column, *side_columns) if name]
            pair: list[object]
            if conversations.has_context(row) or any(map(is_messages, cells)):
                self.assets.write_json(CHAT_COLUMNS_ASSET, [prompt_name])
                layout = [prompt_column or prompt_name, *side_columns]
                read_columns = conversations.get_read_columns(layout)
                pair = list(preference_pairs.parse_pair(row, prompt_column, side_columns, location))
            else:
                header = list(row)
                prompt_column = header[table_header.find_column(prompt_name, header, location)]
                read_columns = {prompt_column, *side_columns}
                cells = [row[name] for name in (prompt_column, *side_columns)]
                prompt, *responses = text_rows.convert_cells_to_texts(location, cells)
                pair = [prompt, responses]
            nonempty_columns = [name for name, cell in row.items() if cell not in (None, "")]
            log_unread_columns(path, nonempty_columns, read_columns, self._logged_columns)
            yield location, pair

    def encode_rows(self, rows: Sequence[Row]) -> list[EncodedPair]:
        """Returns each row's untruncated sides. A row is tokenized only once.

        In a run on conversations, plain texts also get the chat template, as they do in `predict`.
        """
        is_chat = self.text_processor.is_chat
        pairs = self._encoded_pairs[is_chat]
        pending_chats: dict[str, list[Conversation]] = {}
        for location, (prompt, sides) in rows:
            if location in pairs:
                continue
            if isinstance(prompt, Conversation):
                pending_chats[location] = sides
            elif is_chat and not self.text_processor.template.is_rendered(prompt):
                row = dict(zip(["prompt", *SIDES], [prompt, *sides], strict=True))
                pair = preference_pairs.parse_pair(row, "prompt", SIDES, location)
                pending_chats[location] = pair.sides
            else:
                pairs[location] = self._encode_texts(prompt, sides)
        if pending_chats:
            located_sides = [
                (location, side) for location, sides in pending_chats.items() for side in sides
            ]
            encoded_sides = self.text_processor.template.encode_conversations(located_sides)
            for index, location in enumerate(pending_chats):
                pairs[location] = encoded_sides[2 * index : 2 * index + 2]
        return [pairs[location] for location, _ in rows]

    def _encode_texts(self, prompt: str, responses: Sequence[str]) -> EncodedPair:
        """Tokenizes `prompt` with each plain-text response. Only the response has a loss."""
        tokenizer = self.text_processor.tokenizer
        id_pairs = lm_examples.tokenize_prompts_and_responses(tokenizer, [prompt] * 2, responses)
        sides = []
        for prompt_ids, response_ids in id_pairs:
            tokens = np.array(prompt_ids + lm_examples.append_eos(tokenizer, response_ids))
            sides.append([ChatExample(tokens, np.arange(len(tokens)) >= len(prompt_ids))])
        return sides

    def fit_seq_len(self) -> None:
        """Increases the default `data.seq_len` to hold the longest side."""

        def compute_lengths(rows: Sequence[Row]) -> list[int]:
            return list(map(_get_required_length, self.encode_rows(rows)))

        self.text_processor.store_template()
        sequence_length.fit_seq_len(self.dataset, DEFAULT_SEQ_LEN, compute_lengths)

    def create_examples(self, rows: Sequence[Row]) -> tuple[list[TokenExample], int]:
        """Returns an example for each row, and the number that were truncated."""
        seq_len = self.config.data.seq_len
        examples = []
        truncated_count = 0
        for (location, _), sides in zip(rows, self.encode_rows(rows), strict=True):
            required_length = _get_required_length(sides)
            if all(sides) and required_length > seq_len:
                if any(len(side) > 1 for side in sides):
                    raise InputError(
                        f"{location} has an answer of several turns, which can't be truncated to "
                        f"data.seq_len={seq_len}; use {required_length}"
                    )
                sides = _truncate_pair(sides, seq_len + 1)
                truncated_count += 1
            if not all(map(_has_targets, sides)):
                raise InputError(f"{location} has an answer with nothing to score")
            examples.append(_concatenate_sides(sides))
        return examples, truncated_count

    def mixture(self) -> Sequence[Source]:
        self.text_processor.store_template()
        return self.dataset.training_sources

    def eval_data(self) -> Source | None:
        self.text_processor.store_template()
        return self.dataset.load_eval_source()

    def precompute(
        self, sources: Sequence[Source], score: Callable[[Source], Mapping[str, Sum]]
    ) -> None:
        """Scores each new pair with the reference model, and stores the result in the assets.

        Raises:
            InputError: If `init_from` no longer reproduces a stored score.
        """
        examples = _index_examples_by_hash(sources)
        new_keys = [key for key in examples if key not in self.reference_log_probs]
        if not new_keys:
            return
        log.info("Scoring %d pairs with the reference.", len(new_keys))
        # Scoring one stored pair again detects a change of the model in `init_from`.
        stored_keys = [key for key in examples if key in self.reference_log_probs]
        keys = sorted(new_keys + stored_keys[:1], key=lambda key: len(examples[key]["tokens"]))
        terms = score(self.dataset.create_source([examples[key] for key in keys], {}))
        log_prob_pairs = np.stack([terms[f"_{side}"].total for side in SIDES], 1).tolist()
        for key, log_probs in zip(keys, log_prob_pairs, strict=True):
            stored_log_probs = self.reference_log_probs.setdefault(key, log_probs)
            if not np.allclose(stored_log_probs, log_probs, rtol=0.02, atol=0.05):
                reference = self.config.init_from or "a random initialization"
                raise InputError(
                    f"init_from: {reference} is no longer the reference that this run "
                    "started from, so new pairs can't be scored"
                )
        self.assets.write_json(REFERENCE_SCORES_ASSET, self.reference_log_probs)

    def collate(self, examples: Sequence[TokenExample]) -> Batch:
        """Stacks `examples`, and adds their reference log-probabilities as `label`."""
        unscored = [np.nan, np.nan]  # This is used only while `precompute` scores the examples.
        reference_Bx2 = [
            self.reference_log_probs.get(_hash_example(example), unscored) for example in examples
        ]
        return super().collate(examples) | {"label": np.array(reference_Bx2, np.float32)}

    def crop(self, batch: Batch, lengths: np.ndarray) -> Batch:
        return crop_batch(batch, self.dataset.get_padded_length(lengths))

    def loss(self, model: LanguageModel, batch: Batch) -> Terms:
        documents_BxL = batch["documents"]
        log_probs_BxL = lm_loss.compute_log_probs(
            model, batch["tokens"], batch["targets"], documents_BxL
        )
        chosen_B = jnp.where(documents_BxL % 2 == 0, log_probs_BxL, 0).sum(-1)
        rejected_B = jnp.where(documents_BxL % 2 == 1, log_probs_BxL, 0).sum(-1)
        rewards_Bx2 = self.config.dpo.beta * (jnp.stack([chosen_B, rejected_B], 1) - batch["label"])
        margin_B = rewards_Bx2[:, 0] - rewards_Bx2[:, 1]
        return {
            "loss": -jax.nn.log_sigmoid(margin_B),
            "accuracy": margin_B > 0,
            "margin": margin_B,
            "chosen_reward": rewards_Bx2[:, 0],
            "_chosen": chosen_B,
            "_rejected": rejected_B,
        }

    def typical_example(self) -> TokenExample:
        example = dict.fromkeys(["tokens", "targets", "documents"], np.zeros(1))
        return pad_example(example, 2 * self.config.data.seq_len)

    def get_cost_model(self) -> TransformerCost:
        cost_model = super().get_cost_model()
        return cost_model._replace(length=2 * self.config.data.seq_len, is_cropped=True)


def _hash_example(example: TokenExample) -> str:
    """Returns the key of an example in reference.json, which is independent of its padding."""
    is_token = example["tokens"] >= 0
    return hash_arrays(example[name][is_token] for name in ("tokens", "targets"))[:20]


def _index_examples_by_hash(sources: Sequence[Source]) -> dict[str, TokenExample]:
    """Returns the distinct examples of `sources`, without their padding."""
    examples = {}
    for source in sources:
        for index in range(len(source)):
            example = source[index]
            is_token = example["tokens"] >= 0
            unpadded = {name: array[is_token] for name, array in example.items()}
            examples[_hash_example(example)] = unpadded
    return examples


def _get_required_length(sides: EncodedPair) -> int:
    """Returns the `data.seq_len` that holds the longer side."""
    return max(sum(len(example.tokens) - 1 for example in side) for side in sides)


def _has_targets(side: Sequence[ChatExample]) -> bool:
    return any(example.is_target[1:].any() for example in side)


def _truncate_pair(sides: EncodedPair, max_tokens: int) -> EncodedPair:
    """Removes the prompt's start, down to half of `max_tokens`, and then each response's end.

    Both responses must follow the same prompt, so it loses the same tokens on both sides.
    """
    examples = [example for (example,) in sides]
    excess_count = max(len(example.tokens) for example in examples) - max_tokens
    prompt_length = min(int(example.is_target.argmax()) for example in examples)
    start = max(0, min(excess_count, prompt_length - max_tokens // 2))
    window = slice(start, start + max_tokens)
    return [[ChatExample(tokens[window], is_target[window])] for tokens, is_target in examples]


def _concatenate_sides(sides: EncodedPair) -> TokenExample:
    """Returns one row, with even document IDs for the chosen side and odd ones for the rejected."""
    documents = [lm_examples.make_shifted_example(*example) for side in sides for example in side]
    chosen_count = len(sides[0])
    chosen_ids = range(0, 2 * chosen_count, 2)
    rejected_ids = range(2 * chosen_count - 1, 2 * len(documents) - 1, 2)
    return lm_examples.concatenate_examples(documents, [*chosen_ids, *rejected_ids])
