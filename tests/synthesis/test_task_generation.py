import random

from hypothesis import given
from hypothesis import strategies as st

from crossbeam.synthesis.pool import Pool
from crossbeam.synthesis.string_language import StringLanguage
from crossbeam.synthesis.task_generation import GeneratedTaskSource, trace_solution

INDICES = st.integers(0, 10**6)
WEIGHTS = st.sampled_from([range(2, 7), range(7, 12), range(12, 25)])


def generate_task(weights, index):
    return GeneratedTaskSource(StringLanguage(), weights, 10**7, "test")[index]


@given(INDICES, WEIGHTS)
def test_task_does_not_depend_on_global_random_state(index, weights):
    expected = generate_task(weights, index)
    random.seed()
    assert generate_task(weights, index) == expected


@given(INDICES, WEIGHTS)
def test_executing_the_trace_reaches_a_solution_of_the_requested_weight(index, weights):
    task = generate_task(weights, index)
    language = StringLanguage()
    pool = Pool(language, task)
    for step in trace_solution(task.solution, pool):
        arguments = [pool.values[pool.index_by_key[argument.key]] for argument in step.arguments]
        pool.execute(step.operation, arguments)
    assert task.solution.weight in weights
    for example_index in range(len(task.outputs)):
        assert language.is_consistent(str(pool.solution), task, example_index)
