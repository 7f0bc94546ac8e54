"""`train` rejects a training source that is empty, or that the model cannot embed."""

import numpy as np
import pytest
from support.datasets import write_table
from support.tiny_configs import make_classifier_config, make_tiny_config

import crossbeam
from crossbeam import InputError
from crossbeam.workloads.lm import LanguageModelWorkload


class OutOfRangeTokensWorkload(LanguageModelWorkload):
    def mixture(self):
        return [np.tile([1] * 16 + [300], (20, 1))]

    def eval_data(self):
        return None


def test_token_id_outside_vocabulary_is_rejected(tmp_path):
    with pytest.raises(InputError, match="token id 300, outside the vocabulary of 256"):
        crossbeam.train(make_tiny_config(workload=OutOfRangeTokensWorkload), tmp_path)


def test_table_whose_only_row_is_held_out_is_rejected(tmp_path):
    path = write_table(tmp_path / "one.csv", [("hello", 1.5)])
    with pytest.raises(InputError, match="holds no examples"):
        crossbeam.train(make_classifier_config(path, data__task="regression"), tmp_path / "run")
