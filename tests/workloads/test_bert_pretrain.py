"""The examples of BERT pretraining, with a byte tokenizer."""

import numpy as np
import pytest
from support.tiny_configs import resolve_workload

import crossbeam

MASK_ID = 253  # The other special tokens have higher IDs.
SAMPLE_COUNT = 500  # The tolerances below are three standard errors.


@pytest.fixture(scope="module")
def workload(text):
    config = crossbeam.get_config("bert_pretrain")
    config.data.train = str(text)
    config.data.tokenizer = "bytes"
    config.data.seq_len = 103
    return resolve_workload(config)


@pytest.fixture(scope="module")
def source_example(workload):
    return workload.mixture()[0][7]


@pytest.fixture(scope="module")
def batch(workload, source_example):
    """Independent random transforms of one span of 100 tokens."""
    rngs = map(np.random.default_rng, range(SAMPLE_COUNT))
    return workload.collate([workload.transform(source_example, rng, True) for rng in rngs])


def test_targets_are_15_percent_of_the_ordinary_tokens(batch):
    assert batch["targets"].shape == (SAMPLE_COUNT, 15)
    assert batch["targets"].min() > 0
    assert batch["targets"].max() < MASK_ID


def test_80_percent_of_targets_are_masked_and_10_percent_unchanged(batch):
    input_ids = np.take_along_axis(batch["tokens"], batch["places"], 1)
    assert np.mean(input_ids == MASK_ID) == pytest.approx(0.8, abs=0.015)
    assert np.mean(input_ids == batch["targets"]) == pytest.approx(0.1, abs=0.015)


def test_half_of_the_second_segments_are_unrelated(batch):
    assert batch["unrelated"].mean() == pytest.approx(0.5, abs=0.07)


def test_only_related_segments_reconstruct_the_span(batch, source_example):
    span, _ = source_example
    tokens = batch["tokens"].copy()
    np.put_along_axis(tokens, batch["places"], batch["targets"], 1)
    equals_span = [np.array_equal(row[row < MASK_ID], span) for row in tokens]
    assert equals_span == (batch["unrelated"] == 0).tolist()
