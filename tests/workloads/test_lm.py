"""Next-token prediction on plain text."""

import shutil

import numpy as np
import pytest
import tokenizers
from scipy.special import log_softmax
from support.datasets import generate_text
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam import workloads
from crossbeam.experiment import assembly
from crossbeam.experiment.data_schedule import DataSchedule
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.runtime.device_mesh import MeshConfig, create_layout
from crossbeam.storage.checkpoint import checkpoint_metadata

# The published count, plus the rows that pad the vocabulary from 50,257 to 50,304.
GPT2_SMALL_PARAMETER_COUNT = 124_439_808 + (50_304 - 50_257) * 768


def test_evaluation_scores_each_byte_after_the_first_once(tmp_path, text):
    eval_text = generate_text(16 * 10 + 6, seed=5)
    eval_path = tmp_path / "eval.txt"
    eval_path.write_text(eval_text)
    run = crossbeam.train(make_tiny_config(text, data__eval=eval_path), tmp_path / "run")

    tokens = np.frombuffer(eval_text.encode(), np.uint8).astype(int)
    total_loss = 0
    for start in range(0, len(tokens) - 1, 16):
        window = tokens[start : start + 17]
        log_probs = log_softmax(run.model(window[None, :-1])[0], axis=-1)
        total_loss -= log_probs[np.arange(len(window) - 1), window[1:]].sum()
    metrics = read_metrics(run.workdir)[-1]
    assert metrics["eval/examples"] == 11
    assert metrics["eval/loss"] == pytest.approx(total_loss / (len(tokens) - 1), abs=1e-5)


@pytest.fixture(scope="module")
def curriculum_workload(tmp_path_factory):
    """It mixes in a.txt after step 2. The holdout of each source is all exclamation marks."""
    directory = tmp_path_factory.mktemp("curriculum")
    for letter in "ab":
        (directory / f"{letter}.txt").write_text(letter * 190 + "!" * 10)
    config = make_tiny_config(
        f"{directory}/b.txt,{directory}/a.txt",
        data__weights=(1, 0),
        data__curriculum=((2, (1, 3)),),
    )
    return workloads.create_workload(config, {})


@pytest.fixture(scope="module")
def curriculum_batches(curriculum_workload):
    training_data = assembly.load_training_data(curriculum_workload)
    schedule = DataSchedule(checkpoint_metadata.serialize_settings(curriculum_workload.config), [])
    return np.array([training_data.read_examples(schedule, step, range(8)) for step in range(1, 9)])


def test_curriculum_changes_the_mixture_at_its_step(curriculum_batches):
    counts = np.count_nonzero(curriculum_batches[:, :, 0] == ord("a"), axis=1)
    assert counts.tolist() == [0, 0, 6, 6, 6, 6, 6, 6]


def test_holdout_is_evaluated_and_not_trained_on(curriculum_workload, curriculum_batches):
    assert ord("!") not in curriculum_batches
    assert {window[0] for window in curriculum_workload.eval_data()} == {ord("!")}


def test_eval_file_is_excluded_from_training(tmp_path):
    (tmp_path / "train.txt").write_text("a" * 99)
    (tmp_path / "eval.txt").write_text("z" * 99)
    config = make_tiny_config(tmp_path, data__eval=str(tmp_path / "eval.txt"))
    (source,) = workloads.create_workload(config, {}).mixture()
    assert bytes(source.tokens[:]) == b"a" * 99


def test_run_predicts_without_its_data_and_tokenizer_files(tmp_path, text):
    source = tmp_path / "source"
    source.mkdir()
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], vocab_size=280)
    tokenizer.save(str(source / "tokenizer.json"))
    config = make_tiny_config(shutil.copy(text, source), data__tokenizer=source)
    crossbeam.train(config, tmp_path / "run")
    shutil.rmtree(source)

    response = crossbeam.load(tmp_path / "run").predict("the fox", max_tokens=20)
    assert response.startswith("the fox")
    assert len(response) > 27


def test_zero_step_run_evaluates_and_saves_the_initial_weights(tmp_path, text):
    run = crossbeam.train(make_tiny_config(text, steps=0), tmp_path)
    metrics = run.evaluate()
    assert run.step == 0
    assert read_metrics(tmp_path) == [metrics]
    assert metrics["eval/loss"] == pytest.approx(np.log(256), abs=0.1)


@pytest.fixture(scope="module")
def gpt2_workload():
    config = crossbeam.get_config("gpt2_small")
    config.data.tokenizer = "bytes"
    return workloads.create_workload(config, {})


def test_gpt2_small_has_the_published_parameter_count(gpt2_workload):
    setup = RunSetup(gpt2_workload, create_layout(MeshConfig.from_config(gpt2_workload.config)))
    assert setup.model_spec.parameter_count == GPT2_SMALL_PARAMETER_COUNT


def test_gpt2_small_flops_match_the_palm_formula(gpt2_workload):
    matmul_parameter_count = GPT2_SMALL_PARAMETER_COUNT - 1024 * 768  # Without position embeddings.
    expected = 6 * matmul_parameter_count + 12 * 12 * 768 * 1024
    assert gpt2_workload.flops_per_example() / 1024 == pytest.approx(expected, rel=1e-3)
