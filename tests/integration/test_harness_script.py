"""`Run.benchmark` on a generation task, called from a user's script."""

import json
import subprocess
import sys
from typing import NamedTuple

import pytest
from support.post_training import write_jsonl
from support.trained_runs import BIGRAM_CONTEXT_LENGTH, create_bigram_run

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
import crossbeam

with open(sys.argv[1], "a") as file:
    file.write("ran\\n")
# The lines above are unguarded. This guard only keeps a failure of the test from being a hang.
if __name__ == "__main__":
    print(json.dumps(crossbeam.load(sys.argv[2]).benchmark(sys.argv[3])))
"""


class ScriptResult(NamedTuple):
    scores: dict[str, float]
    execution_count: int


@pytest.fixture(scope="module")
def script_result(tmp_path_factory):
    """The result of a task that stops at a special token, and that has one overlong prompt."""
    directory = tmp_path_factory.mktemp("benchmark")
    prompts = ["1", "x " * BIGRAM_CONTEXT_LENGTH + "1"]
    rows = [{"prompt": prompt, "answer": "2"} for prompt in prompts]
    data_path = write_jsonl(directory / "rows.jsonl", rows)
    task = {
        "task": "digits",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["<|end|>"], "max_gen_toks": 8, "do_sample": False},
        # The standard error of chrF is bootstrapped, for which the harness starts processes.
        "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    }
    task_path = directory / "task.yaml"
    task_path.write_text(json.dumps(task))
    script_path = directory / "script.py"
    script_path.write_text(SCRIPT)
    log_path = directory / "executions.txt"
    workdir = create_bigram_run(tmp_path_factory).workdir
    argv = [sys.executable, script_path, log_path, workdir, task_path]
    result = subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True, timeout=400)
    scores = json.loads(result.stdout.splitlines()[-1])
    return ScriptResult(scores, log_path.read_text().count("ran"))


def test_generation_stops_at_a_special_token(script_result):
    assert script_result.scores["digits/exact_match"] == 1


def test_truncated_prompts_are_counted(script_result):
    assert script_result.scores.get("truncated_prompts") == 1


def test_benchmark_does_not_execute_the_script_again(script_result):
    assert script_result.execution_count == 1
