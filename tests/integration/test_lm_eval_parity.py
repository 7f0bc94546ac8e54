"""Compares `Run.benchmark` with lm-evaluation-harness's own Hugging Face back end.

The comparison runs in a child process with one device, for which this file is also the script.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT
from support.processes import run_command

import crossbeam
from crossbeam.analysis import benchmarks

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("default_xla_flags")
@pytest.mark.parametrize(
    "model_name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_stored_scores_match_hf_back_end(tmp_path, text, real_data, model_name):
    workdir = tmp_path / "run"
    run_command(
        "train",
        "--config=lm_finetune",
        f"--workdir={workdir}",
        f"--config.init_from={model_name}",
        "--config.steps=0",
        f"--config.data.train={text}",
        "--config.data.holdout=0",
    )
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    argv = [sys.executable, __file__, model_name, workdir, real_data]
    subprocess.run(argv, check=True, cwd=ROOT, env=env)
    (result_file,) = workdir.glob("evals/0-*.json")
    stored_accuracy = json.loads(result_file.read_text())["scores"]["codah/acc"]
    assert crossbeam.compare(workdir).table["codah/acc"].item() == stored_accuracy


def create_requests(*argument_tuples):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, args, i) for i, args in enumerate(argument_tuples)]


def assert_likelihoods_match(backend, hf_backend):
    requests = create_requests(
        ("The capital of France is", " Paris"),
        ("The capital of France is", " a"),
        ("", "Hello there"),
        ("One, two, ", "three, four"),
    )
    expected = hf_backend.loglikelihood(requests)
    np.testing.assert_allclose(backend.loglikelihood(requests), expected, atol=2e-3)


def assert_rolling_likelihoods_match(backend, hf_backend):
    requests = create_requests(("Café society met at noon. " * 3,))
    expected = hf_backend.loglikelihood_rolling(requests)
    np.testing.assert_allclose(backend.loglikelihood_rolling(requests), expected, atol=2e-3)


def assert_task_scores_match(run, hf_backend, task_files):
    import lm_eval
    from lm_eval.tasks import TaskManager

    actual = run.benchmark(task_files)
    task_manager = TaskManager(include_defaults=False)
    expected = lm_eval.simple_evaluate(
        hf_backend, tasks=task_files, task_manager=task_manager, bootstrap_iters=0
    )["results"]
    for task, metric in ("codah", "acc"), ("codah", "acc_norm"), ("continuing", "chrf"):
        assert actual[f"{task}/{metric}"] == pytest.approx(expected[task][f"{metric},none"])


def compare_back_ends(model_name, workdir, data_directory):
    from lm_eval.models.huggingface import HFLM

    from benchmarks import lm_eval_tasks

    run = crossbeam.load(workdir)
    hf_backend = HFLM(model_name, dtype="float32", device="cpu", batch_size=8)
    backend = benchmarks.create_backend(run._setup, run.weights)
    assert_likelihoods_match(backend, hf_backend)
    assert_rolling_likelihoods_match(backend, hf_backend)
    task_files = lm_eval_tasks.write_tasks(data_directory, workdir.parent, 4)
    assert_task_scores_match(run, hf_backend, task_files)


if __name__ == "__main__":
    compare_back_ends(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
