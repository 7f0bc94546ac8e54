"""Direct preference optimization."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest
from support.datasets import write_table
from support.post_training import (
    decode_bytes,
    make_messages,
    read_training_examples,
    resume_from_step,
    write_jsonl,
)
from support.runs import read_metrics, read_training_result
from support.tiny_configs import make_finetune_config
from support.tiny_models import write_llama_checkpoint

import crossbeam

COLUMNS = "prompt,chosen,rejected"


class DpoResult(NamedTuple):
    config: crossbeam.Config
    run: crossbeam.Run
    swapped_pair_accuracy: float


@pytest.fixture(scope="module")
def dpo_result(tmp_path_factory):
    """A run that prefers " Paris" to " Rome". Its reference model is deleted afterwards."""
    directory = tmp_path_factory.mktemp("dpo")
    source = write_llama_checkpoint(directory / "source")
    rows = [(f"{number} Answer:", " Paris", " Rome") for number in range(20)]
    config = make_finetune_config(
        source,
        write_table(directory / "pairs.csv", rows, COLUMNS),
        workload="lm_dpo",
        data__text=COLUMNS,
        steps=6,
        log_every=1,
        checkpoint__every=3,
        data__holdout=0.2,
    )
    run = crossbeam.train(config, directory / "run")
    swapped = write_table(directory / "swapped.csv", [("33 Answer:", " Rome", " Paris")], COLUMNS)
    swapped_pair_accuracy = run.evaluate(swapped)["eval/accuracy"]
    shutil.rmtree(source)
    return DpoResult(config, run, swapped_pair_accuracy)


def test_initial_policy_equals_the_reference(dpo_result):
    first_metrics = read_metrics(dpo_result.run.workdir)[0]
    assert first_metrics["train/loss"] == pytest.approx(np.log(2), abs=1e-5)


def test_trained_policy_prefers_the_chosen_response(dpo_result):
    last_metrics = read_metrics(dpo_result.run.workdir)[-1]
    assert last_metrics["eval/accuracy"] == 1
    assert last_metrics["eval/loss"] < 0.6


def test_new_pairs_are_scored_against_the_reference(dpo_result):
    assert dpo_result.swapped_pair_accuracy == 0


def test_resume_is_bitwise_exact_without_the_reference_model(dpo_result, tmp_path):
    config, run, _ = dpo_result
    resumed_workdir = resume_from_step(config, run.workdir, tmp_path / "resumed", 3)
    assert read_training_result(resumed_workdir) == read_training_result(run.workdir)


PROMPT = make_messages("a", "b", "c")
CHOSEN = make_messages("a", "b", "c", "x")
REJECTED = make_messages("a", "b", "c", "y")


@pytest.mark.parametrize(
    "row",
    [
        pytest.param({"chosen": CHOSEN, "rejected": REJECTED}, id="complete conversations"),
        pytest.param(
            {"prompt": PROMPT, "chosen": CHOSEN[-1:], "rejected": REJECTED[-1:]}, id="messages"
        ),
        pytest.param({"prompt": PROMPT, "chosen": "x", "rejected": "y"}, id="texts"),
    ],
)
def test_only_the_final_responses_are_targets_in_each_layout(tmp_path, row):
    path = write_jsonl(tmp_path / "pairs.jsonl", [row])
    (example,) = read_training_examples(path, workload="lm_dpo", data__text=COLUMNS)
    assert decode_bytes(example["targets"]) == "x\0\n\ny\0\n\n"
