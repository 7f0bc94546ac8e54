"""No column of a table is ignored silently."""

import logging
import shutil

import pytest
from support.datasets import generate_text
from support.table_files import write_records
from support.tiny_configs import (
    make_classifier_config,
    make_table_config,
    make_tiny_config,
    resolve_workload,
)

from crossbeam import InputError
from crossbeam.config import override

CONFIG_FACTORIES = {
    "lm on text": make_tiny_config,
    "lm on responses": lambda path: make_tiny_config(path, data__label="label"),
    "bert_classify": make_classifier_config,
    "bert_pretrain": lambda path: make_table_config(
        "bert_pretrain", path.parent.parent, data__train=str(path)
    ),
}


def write_table_with_columns(directory, suffix, **columns):
    """Writes 20 rows. `columns` gives each extra column's value in the first 19, and in the last."""
    records = [{"text": generate_text(60, index), "label": "ab"[index % 2]} for index in range(20)]
    for name, (default_value, last_value) in columns.items():
        for record in records:
            record[name] = default_value
        records[-1][name] = last_value
    (directory / "data").mkdir(exist_ok=True)
    return write_records(directory / "data" / f"rows.{suffix}", records)


@pytest.mark.parametrize("workload_name", CONFIG_FACTORIES)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_unread_columns_are_logged_once_per_start(tmp_path, caplog, workload_name, suffix):
    path = write_table_with_columns(tmp_path, suffix, row_id=(1, 2), weight=(1, 1))
    eval_path = shutil.copy(path, path.with_stem("copy"))
    config = CONFIG_FACTORIES[workload_name](path)
    override(config, {"data.eval": str(eval_path), "data.holdout": 0})
    expected = "row_id, weight." if config.data.label else "label, row_id, weight."
    caplog.set_level(logging.INFO, "crossbeam")
    for _ in range(2):  # The second start finds the scan in the cache.
        caplog.clear()
        resolve_workload(config)
        (message,) = [message for message in caplog.messages if "row_id" in message]
        assert message.rpartition(": ")[2] == expected


@pytest.mark.parametrize("workload_name", CONFIG_FACTORIES)
@pytest.mark.parametrize(
    ("suffix", "column", "values"),
    [
        ("csv", "Sample Weight", (1, 0.5)),
        ("jsonl", "weight", (None, 0)),
        ("parquet", "loss_mask", ([1, 1], [0, 1])),
        ("csv", "completion_mask", ([True], [False, True])),
        ("jsonl", "labels", ([5, 6], [-100, 6])),
    ],
)
def test_loss_column_is_rejected_unless_ignored(tmp_path, workload_name, suffix, column, values):
    path = write_table_with_columns(tmp_path, suffix, **{column: values})
    config = CONFIG_FACTORIES[workload_name](path)
    with pytest.raises(InputError, match=f"column '{column}'.*data.ignored_columns={column}"):
        resolve_workload(config)
    resolve_workload(override(config, {"data.ignored_columns": column}))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_token_labels_are_rejected_only_if_they_differ_from_input_ids(tmp_path, suffix):
    record = {"text": "some text", "input_ids": [5, 6], "labels": [5, 6]}
    resolve_workload(make_tiny_config(write_records(tmp_path / f"same.{suffix}", [record])))
    path = write_records(tmp_path / f"other.{suffix}", [record, record | {"labels": [7, 8]}])
    with pytest.raises(InputError, match="column 'labels'"):
        resolve_workload(make_tiny_config(path))


def test_token_mask_of_conversation_is_rejected(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    record = {"messages": messages, "assistant_masks": [0, 1]}
    path = write_records(tmp_path / "chats.jsonl", [record])
    with pytest.raises(InputError, match="assistant_masks"):
        resolve_workload(make_tiny_config(path))


def test_column_named_weight_is_accepted_as_regression_label(tmp_path):
    path = write_table_with_columns(tmp_path, "csv", weight=(70.5, 80.5))
    workload = resolve_workload(make_classifier_config(path, data__label="weight"))
    assert workload.task.class_names == []
