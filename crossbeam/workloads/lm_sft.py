"""Supervised fine-tuning (SFT) on a table of prompts and responses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from crossbeam.config import Config, Data
from crossbeam.data.tabular import table_reader, text_rows
from crossbeam.data.tabular.padded_examples import TokenExample, crop_batch, pad_example
from crossbeam.data.tabular.table_reader import Row
from crossbeam.data.text import lm_examples
from crossbeam.errors import InputError
from crossbeam.generation import response_notes
from crossbeam.generation.text_generation import GenerationOptions
from crossbeam.models.language_model import LanguageModel
from crossbeam.models.transformer.cost import TransformerCost
from crossbeam.storage.paths import PathLike
from crossbeam.workload import Batch, Source, Terms
from crossbeam.workloads.parts import sequence_length
from crossbeam.workloads.parts.causal_lm import HEALED_TOKENS_ASSET, CausalLmWorkload
from crossbeam.workloads.parts.tabular_dataset import TabularDataset

if TYPE_CHECKING:
    import pandas as pd


class SftWorkload(CausalLmWorkload):
    """Trains on each prompt's response and its end token. The prompt has no loss."""

    def __init__(self, config: Config, assets: Mapping[str, bytes]) -> None:
        super().__init__(config, assets)
        self.dataset = TabularDataset(
            self.text_processor, self.read_rows, self.create_examples, has_labels=False
        )

    def get_columns(self) -> list[str]:
        """Returns the names of the prompt's column and of the response's."""
        data_config = self.config.data
        names = [*text_rows.parse_column_names(data_config.text), data_config.label.strip()]
        columns = [name for name in names if name]
        if len(columns) != 2:
            raise InputError(
                "give the prompt's column as data.text, and the response's as data.label; "
                f"got data.text={data_config.text!r} and data.label={data_config.label!r}"
            )
        return columns

    def read_rows(self, path: PathLike) -> Iterable[Row]:
        """Returns the prompt and the response of each row in a file."""
        return table_reader.read_rows(path, self.get_columns(), self.config.data.header)

    def fit_seq_len(self) -> None:
        """Increases the default `data.seq_len` to hold the longest prompt and response."""

        def compute_lengths(rows: Sequence[Row]) -> list[int]:
            tokenizer = self.text_processor.tokenizer
            pairs = lm_examples.tokenize_prompts_and_responses(tokenizer, *_split_columns(rows))
            # The last token is only a target.
            return [
                len(prompt_ids) + len(lm_examples.append_eos(tokenizer, response_ids)) - 1
                for prompt_ids, response_ids in pairs
            ]

        sequence_length.fit_seq_len(self.dataset, Data.seq_len, compute_lengths)

    def create_examples(self, rows: Sequence[Row]) -> tuple[list[TokenExample], int]:
        """Returns an example for each row, and the number that were truncated.

        A prompt's last token may merge with the start of its response. Such tokens are stored in
        the assets, so that generation can apply token healing to them.
        """
        tokenizer = self.text_processor.tokenizer
        max_tokens = self.config.data.seq_len + 1
        prompts, responses = _split_columns(rows)
        standalone_prompts = tokenizer.encode(prompts)
        pairs = lm_examples.tokenize_prompts_and_responses(tokenizer, prompts, responses)
        healed_token_ids = set(self.assets.read_json(HEALED_TOKENS_ASSET) or ())
        examples = []
        truncated_count = 0
        for row, standalone_ids, pair in zip(rows, standalone_prompts, pairs, strict=True):
            location, _ = row
            prompt_ids, response_ids = pair
            if not response_ids:
                raise InputError(f"{location} has an empty response")
            standalone_length = len(lm_examples.prepend_bos(tokenizer, standalone_ids))
            if len(standalone_ids) and standalone_length > len(prompt_ids):
                healed_token_ids.add(int(standalone_ids[-1]))
            response_ids = lm_examples.append_eos(tokenizer, response_ids)
            if len(prompt_ids) + len(response_ids) > max_tokens:
                truncated_count += 1
            examples.append(lm_examples.make_sft_example(prompt_ids, response_ids, max_tokens))
        if healed_token_ids:
            self.assets.write_json(HEALED_TOKENS_ASSET, sorted(healed_token_ids))
        return examples, truncated_count

    def mixture(self) -> Sequence[Source]:
        return self.dataset.training_sources

    def eval_data(self) -> Source | None:
        return self.dataset.load_eval_source()

    def crop(self, batch: Batch, lengths: np.ndarray) -> Batch:
        return crop_batch(batch, self.dataset.get_padded_length(lengths))

    def loss(self, model: LanguageModel, batch: Batch) -> Terms:
        return self.compute_next_token_terms(model, batch["tokens"], batch["targets"])

    def predict(self, model: LanguageModel, inputs: Any, **options: Any) -> Any:
        """Generates responses as the base class does, except for a table or list of plain prompts.

        With one sample each, those give a DataFrame whose rows match the input's, including blanks.
        """
        generation = GenerationOptions(**options)
        if isinstance(inputs, str) or generation.chat or generation.samples > 1:
            return super().predict(model, inputs, **options)
        generation.stream = None

        def predict_texts(rows: list[list[str]]) -> "pd.DataFrame":
            prompts = [prompt for (prompt,) in rows]
            return response_notes.create_table(self.generate_responses(model, prompts, generation))

        return self.dataset.predict_rows(inputs, self.get_columns()[:1], predict_texts)

    def typical_example(self) -> TokenExample:
        example = dict.fromkeys(["tokens", "targets"], np.zeros(1))
        return pad_example(example, self.config.data.seq_len)

    def get_cost_model(self) -> TransformerCost:
        return super().get_cost_model()._replace(is_cropped=True)


def _split_columns(rows: Sequence[Row]) -> tuple[Sequence[str], Sequence[str]]:
    """Returns the prompts and the responses of `rows`."""
    pairs = [text_rows.convert_cells_to_texts(location, cells) for location, cells in rows]
    prompts, responses = zip(*pairs, strict=True)
    return prompts, responses
