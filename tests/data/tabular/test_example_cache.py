"""A cache hit gives the same examples, assets and log messages as reading the table."""

import logging
import logging.handlers
from typing import NamedTuple
from unittest import mock

import pytest
from support.datasets import generate_text, write_table
from support.tiny_configs import make_classifier_config, resolve_workload

from crossbeam.data.tabular import table_reader
from crossbeam.storage import disk_cache

ROWS = [(f"{i} {generate_text(40 + i % 30, i)}", "ab"[i % 2]) for i in range(5000)]


class StartupResult(NamedTuple):
    class_names: list
    examples: list
    fingerprint: dict
    assets: dict
    messages: list


def start_workload(path, assets=None):
    """Loads a classifier's data. Returns the result, and whether the table's rows were read."""
    logger = logging.getLogger("crossbeam")
    handler = logging.handlers.BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    try:
        workload = resolve_workload(make_classifier_config(path, data__seq_len=64))
        workload.assets.update(assets or {})
        with mock.patch.object(table_reader, "read_rows", wraps=table_reader.read_rows) as spy:
            class_names = workload.task.class_names
            (training_source,) = workload.mixture()
            eval_source = workload.eval_data()
    finally:
        logger.removeHandler(handler)
    examples = [
        {field: value.tolist() for field, value in source[index].items()}
        for source in (training_source, eval_source)
        for index in (0, -1)
    ]
    messages = [record.getMessage() for record in handler.buffer]
    result = StartupResult(
        class_names, examples, training_source.fingerprint, dict(workload.assets), messages
    )
    return result, spy.called


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "large.csv", ROWS)


@pytest.fixture(scope="module")
def first_start(table_path):
    """The result of a start that fills the cache."""
    result, has_read_rows = start_workload(table_path)
    assert has_read_rows
    assert "were truncated" in result.messages[0]
    return result


def test_new_run_reads_no_rows(table_path, first_start):
    assert start_workload(table_path) == (first_start, False)


def test_resumed_run_reads_no_rows(table_path, first_start):
    assert start_workload(table_path, first_start.assets) == (first_start, False)


def test_corrupt_arrays_are_recomputed(table_path, first_start):
    for array_file in disk_cache.get_cache_directory("tables").glob("[0-9a-f]" * 32):
        array_file.write_bytes(array_file.read_bytes()[:-1] + b"!")
    assert start_workload(table_path) == (first_start, True)


def test_edited_table_is_read_again(table_path, first_start):
    original_content = table_path.read_bytes()
    write_table(table_path, [(text, label.upper() + "x") for text, label in ROWS])
    try:
        result, _ = start_workload(table_path)
    finally:
        table_path.write_bytes(original_content)
    assert result.class_names == ["Ax", "Bx"]


def test_new_training_class_invalidates_cached_eval_examples(tmp_path):
    eval_rows = [(f"{index} {generate_text(60, index)}", "b") for index in range(5000)]
    eval_path = write_table(tmp_path / "dev.csv", eval_rows)
    for class_names in ["b", "c"], ["a", "b", "c"]:
        path = write_table(tmp_path / "train.csv", [(name * 2, name) for name in class_names])
        workload = resolve_workload(make_classifier_config(path, data__eval=str(eval_path)))
        assert workload.eval_data()[0]["label"] == class_names.index("b")
