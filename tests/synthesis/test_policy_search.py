"""Search, rollouts and table completion, with the built-in policy."""

import collections

import numpy as np
import pandas as pd
import pytest
from support import ROOT
from support.synthesis_runs import create_built_in_policy_run

import crossbeam
from crossbeam.synthesis.policy_search import search_with_policy
from crossbeam.synthesis.pool import Pool
from crossbeam.synthesis.rollouts import collect_training_examples
from crossbeam.synthesis.string_language import StringLanguage
from crossbeam.synthesis.task_generation import GeneratedTaskSource, trace_solution

LANGUAGE = StringLanguage()


@pytest.fixture(scope="module")
def policy_run(tmp_path_factory):
    return create_built_in_policy_run(tmp_path_factory.mktemp("policy"), 1000, "policy")


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    return create_built_in_policy_run(tmp_path_factory.mktemp("default"), 9000, "auto")


def test_search_spends_its_exact_budget_on_distinct_well_typed_candidates(policy_run):
    execution_counts = collections.Counter()

    class RecordingPool(Pool):
        def execute(self, operation, arguments):
            assert tuple(argument.key[0] for argument in arguments) == operation.takes
            execution_counts[operation, *(argument.key for argument in arguments)] += 1
            super().execute(operation, arguments)

    task = policy_run.workload.mixture()[0][0]
    unreachable_outputs = tuple(f"é{index}ß" for index in range(len(task.outputs)))
    pool = RecordingPool(LANGUAGE, task._replace(outputs=unreachable_outputs))
    search_with_policy(pool, 3000, policy_run.model, np.random.default_rng(0))
    assert len(execution_counts) == pool.candidate_count == 3000


def test_rollout_records_each_solution_step_against_the_pool_at_that_time(policy_run):
    source = GeneratedTaskSource(LANGUAGE, range(12, 25), 9, "test")
    tasks = [source[index] for index in range(4)]
    examples = collect_training_examples(LANGUAGE, policy_run.model, tasks)
    for task, example in zip(tasks, examples, strict=True):
        initial_pool = Pool(LANGUAGE, task)
        pool_sizes = example["pool_sizes"][example["pool_sizes"] > 0]
        assert len(pool_sizes) == len(trace_solution(task.solution, initial_pool))
        assert pool_sizes[0] == len(initial_pool.values)
        assert pool_sizes[-1] > pool_sizes[0] + 50
        assert (example["targets"][: len(pool_sizes)] < pool_sizes[:, None]).all()


def test_predict_uses_an_example_beyond_the_first_eight(policy_run):
    codes = [f"{number}{number + 1}-x" for number in range(9)] + ["1234-y", "567-z"]
    table = pd.DataFrame({"code": codes, "number": [code[:-2] for code in codes[:-1]] + [None]})
    table.loc[1, "code"] += "x"
    assert policy_run.predict(table)["number"].iloc[-1] == "567"


def test_predict_keeps_integers_in_a_column_with_blanks(policy_run):
    table = policy_run.predict({"code": ["a-12", "bc-345", "c-7", "d-60"], "n": [12, 345, 7, None]})
    assert table["n"].tolist() == ["12", "345", "7", "60"]


def test_predict_can_output_a_label_first_seen_after_eight_rows(policy_run):
    texts = [*"abcdefgh", "long", "word", "more", "z"]
    labels = ["short"] * 8 + ["no"] * 2 + ["", ""]
    assert policy_run.predict({"word": texts, "is": labels})["is"].tolist()[-2:] == ["no", "short"]


def test_predict_rejects_contradictory_examples(policy_run):
    with pytest.raises(crossbeam.InputError, match="contradicts itself"):
        policy_run.predict({"a": ["x", "x", "y"], "b": ["1", "2", ""]})


def test_predict_reports_an_exhausted_budget(policy_run):
    with pytest.raises(crossbeam.Error, match="no formula fits the table within 1,000 candidates"):
        policy_run.predict({"a": ["one", "two", "six"], "b": ["uno", "dos", ""]})


def test_default_method_reformats_dates(default_run):
    days = ["2021-03-04", "1999-12-25", "2010-07-15"]
    table = default_run.predict({"day": days, "long": ["4 March 2021", "25 December 1999", ""]})
    assert table["long"].tolist()[-1] == "15 July 2010"
    assert 'Date(day, "mdy", "%-d %B")' in table.attrs["formula"]


def test_default_method_generalizes_on_common_spreadsheet_tasks(default_run):
    metrics = default_run.evaluate(ROOT / "benchmarks/everyday_tasks.json")
    assert metrics["eval/generalises"] >= 0.85 * metrics["eval/tasks"]
