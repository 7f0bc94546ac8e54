"""A response that outgrows the model's context gets a note and one warning."""

import logging

import pytest
from support.trained_runs import BIGRAM_CONTEXT_LENGTH, create_bigram_run


@pytest.fixture(scope="module")
def bigram_run(tmp_path_factory):
    return create_bigram_run(tmp_path_factory)


@pytest.fixture
def captured_log(caplog, monkeypatch):
    """Captures each of crossbeam's records exactly once, however its logger was configured."""
    logger = logging.getLogger("crossbeam")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog


def test_response_that_fills_the_context_has_no_note(bigram_run, captured_log):
    # The prompt is BOS, a space and "7", and the last new token is never an input.
    response = bigram_run.predict("7", max_tokens=BIGRAM_CONTEXT_LENGTH - 2)
    assert type(response) is str
    assert not captured_log.messages


def test_response_beyond_the_context_has_the_warning_as_its_note(bigram_run, captured_log):
    response = bigram_run.predict("7", max_tokens=3 * BIGRAM_CONTEXT_LENGTH)
    assert response == "7" + "87" * (3 * BIGRAM_CONTEXT_LENGTH // 2)
    assert captured_log.messages == [response.note]
    assert f"context of {BIGRAM_CONTEXT_LENGTH} tokens" in response.note


def test_table_has_a_note_for_each_overflowing_response(bigram_run, captured_log):
    long_prompt = "x " * BIGRAM_CONTEXT_LENGTH + "3"
    table = bigram_run.predict(["1", "7", long_prompt, long_prompt], max_tokens=40)
    assert len(captured_log.messages) == 1
    assert [bool(note) for note in table["note"]] == [False, True, True, True]
    assert "passed the context" in table["note"][1]
    assert "was cut" in table["note"][2]


def test_table_without_overflow_has_no_note_column(bigram_run):
    assert list(bigram_run.predict(["1"], max_tokens=8).columns) == ["prompt", "response"]
