"""Group relative policy optimization (GRPO), with one optimizer step on each batch of samples.

Array names end in their shape: B prompts in the batch, G completions in a group, L length.
"""

import functools
import json
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from crossbeam.config import Config
from crossbeam.data.chat import conversations
from crossbeam.data.chat.conversations import CHAT_COLUMNS_ASSET
from crossbeam.data.chat.message_parsing import is_messages
from crossbeam.data.tabular import table_reader, text_rows
from crossbeam.data.tabular.padded_examples import TokenExample, pad_example
from crossbeam.data.tabular.table_reader import Row
from crossbeam.data.text import length_buckets, lm_examples
from crossbeam.errors import InputError
from crossbeam.generation.decode_loop import Prompt, SamplingOptions
from crossbeam.generation.text_generation import ResponseDetokenizer
from crossbeam.models.language_model import LanguageModel
from crossbeam.models.transformer.cost import TransformerCost
from crossbeam.storage.paths import PathLike
from crossbeam.workload import Batch, Source, Sum, Terms
from crossbeam.workloads.parts import lm_loss, sequence_length
from crossbeam.workloads.parts.causal_lm import CausalLmWorkload
from crossbeam.workloads.parts.tabular_dataset import TabularDataset

DEFAULT_SEQ_LEN = 512  # The `data.seq_len` of the lm_grpo recipe.
ADVANTAGE_EPSILON = 1e-4  # Avoids a division by zero if a group's rewards are equal.


class Rollout(NamedTuple):
    """A prompt, a sampled completion including any end token, and its reward."""

    prompt_ids: list[int]
    completion_ids: list[int]
    reward: float


class GrpoWorkload(CausalLmWorkload):
    """Trains a model to maximize `grpo.reward` on its own samples.

    A source's example is a prompt, which `prepare` turns into a group of scored completions.
    """

    metric = "eval/reward"
    mode = "max"
    inherits_chat_mode = True

    def __init__(self, config: Config, assets: Mapping[str, bytes]) -> None:
        super().__init__(config, assets)
        self.dataset = TabularDataset(
            self.text_processor,
            self.read_rows,
            self.create_examples,
            has_labels=True,
            is_cacheable=False,
        )

    def read_rows(self, path: PathLike) -> Iterator[Row]:
        """Yields each row's prompt text, and all of its cells for the reward function."""
        if not callable(self.config.grpo.reward):
            raise InputError("lm_grpo needs a config file that sets grpo.reward to a function")
        column = self.config.data.text
        for location, row in table_reader.read_named_rows(path, [column]):
            if self._is_conversation(row):
                self.assets.write_json(CHAT_COLUMNS_ASSET, [column])
                cells = conversations.remove_null_padding(row, path)
                prompt = self.text_processor.render_prompt(cells, column, location)
            else:
                (prompt,) = text_rows.convert_cells_to_texts(location, [row[column]])
            yield location, [prompt, row]

    def _is_conversation(self, row: Mapping[str, object]) -> bool:
        """Returns whether the prompt is a list of messages, or has context such as tools."""
        cells = conversations.drop_columns(row, self.config.data.ignored_columns.split(","))
        return is_messages(row[self.config.data.text]) or conversations.has_context(cells)

    def encode_prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        """Returns each prompt's token IDs.

        In a run on conversations, plain texts also get the chat template, as they do in `predict`.
        """
        tokenizer = self.text_processor.tokenizer
        if not self.text_processor.is_chat:
            encoded = tokenizer.encode([prompt for _, (prompt, _) in rows])
            return [lm_examples.prepend_bos(tokenizer, token_ids) for token_ids in encoded]
        column = self.config.data.text
        prompts = []
        for location, (prompt, row) in rows:
            if self._is_conversation(row) or self.text_processor.template.is_rendered(prompt):
                prompts.append(prompt)
            else:
                prompts.append(self.text_processor.render_prompt(row, column, location))
        return [token_ids.tolist() for token_ids in tokenizer.encode(prompts)]

    def fit_seq_len(self) -> None:
        """Increases the default `data.seq_len` to hold the longest prompt and its completion."""

        def compute_lengths(rows: Sequence[Row]) -> list[int]:
            max_tokens = self.config.grpo.max_tokens
            return [len(prompt_ids) + max_tokens for prompt_ids in self.encode_prompts(rows)]

        sequence_length.fit_seq_len(self.dataset, DEFAULT_SEQ_LEN, compute_lengths)

    def create_examples(self, rows: Sequence[Row]) -> tuple[list[TokenExample], int]:
        """Returns each prompt with its row as JSON, and the number that lost their start."""
        seq_len = self.config.data.seq_len
        max_tokens = self.config.grpo.max_tokens
        max_prompt_length = seq_len - max_tokens
        if max_prompt_length < 1:
            raise InputError(
                f"grpo.max_tokens={max_tokens} leaves no positions for a prompt within "
                f"data.seq_len={seq_len}; increase data.seq_len or decrease grpo.max_tokens"
            )
        examples = []
        truncated_count = 0
        for (_, (_, row)), prompt_ids in zip(rows, self.encode_prompts(rows), strict=True):
            if len(prompt_ids) > max_prompt_length:
                truncated_count += 1
            tokens = np.array(prompt_ids[-max_prompt_length:], np.int32)
            examples.append({"tokens": tokens, "row": json.dumps(row, default=str)})
        return examples, truncated_count

    def mixture(self) -> Sequence[Source]:
        return self.dataset.training_sources

    def eval_data(self) -> Source | None:
        return self.dataset.load_eval_source()

    def transform(
        self, example: TokenExample, rng: np.random.Generator, training: bool
    ) -> TokenExample:
        """Adds a seed for each completion, so that a resumed run samples the same ones."""
        return example | {"seeds": rng.integers(2**31, size=self.config.grpo.samples)}

    def prepare(self, model: LanguageModel, examples: Sequence[TokenExample]) -> list[Batch]:
        """Returns a group of `grpo.samples` completions with advantages for each prompt."""
        requests = [(example, seed) for example in examples for seed in example["seeds"].tolist()]
        rollouts = self._sample_rollouts(model, requests, temperature=1)
        self.release_generator()  # The training step needs the memory of its weights.
        group_size = self.config.grpo.samples
        return [
            self._collate_group(rollouts[start : start + group_size])
            for start in range(0, len(rollouts), group_size)
        ]

    def loss(self, model: LanguageModel, batch: Batch) -> Terms:
        """Returns the policy-gradient loss, in which every completion token has the same weight.

        The samples come from the current weights, so PPO's probability ratio is always 1.
        """
        shape = batch["tokens"].shape
        _, group_size, length = shape
        log_probs_BxGxL = lm_loss.compute_log_probs(
            model, batch["tokens"].reshape(-1, length), batch["targets"].reshape(-1, length)
        ).reshape(shape)
        log_probs_BxG = log_probs_BxGxL.sum(-1)
        token_counts_B = (batch["targets"] >= 0).sum((1, 2))
        return {
            "loss": Sum(-(batch["advantages"] * log_probs_BxG).sum(-1), token_counts_B),
            "reward": batch["rewards"].mean(-1),
            "reward_std": jnp.std(batch["rewards"], -1, ddof=1),
            "entropy": Sum(-log_probs_BxG.sum(-1), token_counts_B),
            "completion_tokens": Sum(token_counts_B, group_size),
        }

    def evaluate(self, model: LanguageModel, example: TokenExample) -> Terms:
        """Returns the reward and the length of the greedy completion."""
        (rollout,) = self._sample_rollouts(model, [(example, 0)], temperature=0)
        return {"reward": rollout.reward, "completion_tokens": len(rollout.completion_ids)}

    def typical_example(self) -> TokenExample:
        group_size = self.config.grpo.samples
        ids_GxL = np.zeros((group_size, self.config.data.seq_len), np.int32)
        zeros_G = np.zeros(group_size)
        return {"tokens": ids_GxL, "targets": ids_GxL, "rewards": zeros_G, "advantages": zeros_G}

    def get_cost_model(self) -> TransformerCost:
        cost_model = super().get_cost_model()
        return cost_model._replace(sequence_count=self.config.grpo.samples, is_cropped=True)

    def _sample_rollouts(
        self, model: LanguageModel, requests: Sequence[tuple[TokenExample, int]], temperature: float
    ) -> list[Rollout]:
        """Samples and scores one completion for each example and seed in `requests`."""
        prompts = []
        for example, seed in requests:
            prompt_ids = example["tokens"][example["tokens"] >= 0].tolist()
            prompts.append(Prompt(prompt_ids, self.config.grpo.max_tokens, seed))
        tokenizer = self.text_processor.tokenizer
        end_token_ids = self.text_processor.end_token_ids
        sampling = SamplingOptions(
            tokenizer.vocab_size, temperature, end_tokens=end_token_ids, keep_end_token=True
        )
        completions = self.get_generator(model)(prompts, sampling)

        rollouts = []
        for (example, _), prompt, new_ids in zip(requests, prompts, completions, strict=True):
            text_ids = [token_id for token_id in new_ids if token_id not in end_token_ids]
            text, _ = ResponseDetokenizer(tokenizer, prompt.tokens).decode_response(text_ids)
            reward = self._compute_reward(text, json.loads(example["row"]))
            rollouts.append(Rollout(list(prompt.tokens), new_ids, reward))
        return rollouts

    def _compute_reward(self, completion: str, row: dict[str, object]) -> float:
        reward_function = self.config.grpo.reward
        assert reward_function is not None  # `read_rows` has validated it.
        reward = reward_function(completion, row)
        if not (isinstance(reward, numbers.Real | np.bool_) and math.isfinite(reward)):
            raise InputError(
                f"grpo.reward gave {reward!r} for {completion!r:.80}, not a finite number"
            )
        return float(reward)

    def _collate_group(self, rollouts: Sequence[Rollout]) -> Batch:
        """Returns one prompt's padded rollouts, with their rewards standardized as advantages."""
        rewards_G = np.array([rollout.reward for rollout in rollouts])
        advantages_G = (rewards_G - rewards_G.mean()) / (rewards_G.std(ddof=1) + ADVANTAGE_EPSILON)
        examples = []
        for prompt_ids, completion_ids, _ in rollouts:
            example = lm_examples.make_sft_example(
                prompt_ids, completion_ids, self._rollout_length + 1
            )
            examples.append(pad_example(example, self._rollout_length))
        return self.collate(examples) | {
            "rewards": rewards_G.astype(np.float32),
            "advantages": advantages_G.astype(np.float32),
        }

    @functools.cached_property
    def _rollout_length(self) -> int:
        """The padded length of every rollout, so that the training step compiles only once."""
        max_prompt_length = max(max(source.lengths) for source in self.dataset.training_sources)
        return length_buckets.round_up_to_bucket(
            max_prompt_length + self.config.grpo.max_tokens, self.config.data.seq_len
        )
