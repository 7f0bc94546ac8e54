from crossbeam.synthesis.enumeration import search_by_enumeration
from crossbeam.synthesis.language import Task, variables
from crossbeam.synthesis.pool import Pool
from crossbeam.synthesis.string_language import StringLanguage

TASK = Task(variables([["ab-cd", "x-yzw", "pqrs-t"]]), ("AB-", "X-", "PQRS-"))


def test_enumeration_stops_at_the_budget():
    pool = Pool(StringLanguage(), TASK)
    search_by_enumeration(pool, 500)
    assert pool.solution is None
    assert pool.candidate_count == 500


def test_enumeration_finds_a_minimal_program():
    pool = Pool(StringLanguage(), TASK)
    search_by_enumeration(pool, 50_000)
    assert pool.solution.weight == 6
