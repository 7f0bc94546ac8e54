"""Multiple choice with BERT, which scores each candidate answer together with the prompt.

Array names end in their shape: B batch, C choices, L length.
"""

import string
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from crossbeam.data.tabular import label_columns, missing_labels, text_rows
from crossbeam.data.tabular.label_schema import LabelSchema
from crossbeam.data.tabular.padded_examples import TokenExample, pad_example
from crossbeam.errors import InputError
from crossbeam.interop.hf.pretrained_loader import HfPretrainedLoader
from crossbeam.models.bert import Bert
from crossbeam.models.transformer.cost import TransformerCost
from crossbeam.workloads.bert_classify import BertClassificationWorkload, get_label_cells


class BertMultipleChoiceWorkload(BertClassificationWorkload):
    """A classifier whose classes are the indices of the choices.

    `data.text` names the prompt's column, followed by a column for each choice.
    """

    hf_task = "MultipleChoice"

    @property
    def output_count(self) -> int:
        """Each pair of the prompt and a choice has one logit."""
        return 1

    @property
    def choice_columns(self) -> list[str]:
        """The names of the choices' columns."""
        _, *columns = text_rows.parse_column_names(self.config.data.text)
        if len(columns) < 2:
            raise InputError(
                "data.text must name the prompt's column, then those of two or more choices; "
                f"got data.text={self.config.data.text!r}"
            )
        return columns

    @property
    def choice_count(self) -> int:
        return len(self.choice_columns)

    def infer_schema(self) -> LabelSchema:
        """Returns the naming of the choices that matches the most distinct training labels.

        A label may be an index from 0, an index from 1, a letter, or the name of a column.
        """
        cells = get_label_cells(self.dataset.split.items)
        cells = missing_labels.remove_markers(cells, missing_labels.MARKERS)
        zero_based = [str(index) for index in range(self.choice_count)]
        one_based = [str(index + 1) for index in range(self.choice_count)]
        letters = list(string.ascii_uppercase[: self.choice_count])
        if all(
            label_columns.contains_all_labels(names, cells) for names in (zero_based, one_based)
        ):
            raise InputError(
                f"no label is 0 or {self.choice_count}, so labels could count from 0 or from 1; "
                "use letters"
            )
        distinct_cells = {str(label): (location, label) for location, label in cells}.values()

        def count_matches(class_names: list[str]) -> int:
            matches = [
                cell
                for cell in distinct_cells
                if label_columns.contains_all_labels(class_names, [cell])
            ]
            return len(matches)

        namings = [zero_based, one_based, letters, self.choice_columns]
        return LabelSchema(max(namings, key=count_matches))

    def encode_texts(self, rows: Sequence[Sequence[str]]) -> tuple[list[TokenExample], int]:
        """Returns examples with a sequence for each choice, and the number of those truncated."""
        text_pairs = [(prompt, choice) for prompt, *choices in rows for choice in choices]
        pairs, truncated_count = super().encode_texts(text_pairs)
        choice_count = self.choice_count
        examples = []
        for start in range(0, len(pairs), choice_count):
            row_pairs = pairs[start : start + choice_count]
            max_length = max(len(pair["tokens"]) for pair in row_pairs)
            examples.append(self.collate([pad_example(pair, max_length) for pair in row_pairs]))
        return examples, truncated_count

    def compute_logits(
        self, model: Bert, tokens: jax.Array, segments: jax.Array, packed_length: int = 0
    ) -> jax.Array:
        """Returns a logit for each choice, from `tokens` and `segments` of shape BxCxL."""
        batch_size, choice_count, length = tokens.shape
        logits = model(tokens.reshape(-1, length), segments.reshape(-1, length), packed_length)
        return logits.reshape(batch_size, choice_count)

    def summarize(self, values: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Returns no F1 scores, since a choice's index is not a meaningful class."""
        return {}

    def serving_inputs(self, rows: int) -> dict[str, np.ndarray]:
        inputs = super().serving_inputs(rows)
        stacked = {name: np.stack([array] * self.choice_count, 1) for name, array in inputs.items()}
        # The choices must differ, or the export's check could not detect their reordering.
        choices = [np.roll(inputs["input_ids"], shift, 1) for shift in range(self.choice_count)]
        return stacked | {"input_ids": np.stack(choices, 1)}

    def get_head_exporter(self) -> None:
        """Returns None, since transformers' multiple-choice models have no class names."""

    def get_pretrained_loader(self) -> HfPretrainedLoader:
        """Returns a loader that keeps the last layer, whose one logit needs no class names."""
        return HfPretrainedLoader(
            self.config, self.assets, self.hf_task, "encoder", self.text_processor
        )

    def get_cost_model(self) -> TransformerCost:
        return super().get_cost_model()._replace(sequence_count=self.choice_count)
