"""record.json keeps the keys of run format 3, whatever the fields are called."""

import dataclasses
import json

import pytest
from etils import epath

import crossbeam
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata, serialize_settings

# Each stored key in order, with the field that it holds and a value that no other field has.
FORMAT_3_ENTRIES = [
    ("settings", "settings", serialize_settings(crossbeam.Config())),
    ("data", "data_fingerprint", {"content": "a", "files": {}}),
    ("step", "step", 2),
    ("steps", "total_steps", 3),
    ("examples_consumed", "examples_consumed", 16),
    ("elapsed_s", "elapsed_seconds", 1.5),
    ("changes", "config_changes", [{"step": 1, "field": "seed", "old": 0, "new": 1}]),
    ("row", "metrics_row", {"step": 2}),
    ("owes_evaluation", "evaluation_pending", True),
    ("finished", "finished", False),
    ("best", "best_evaluation", {"step": 2, "metric": "eval/loss", "value": 0.5, "basis": []}),
    ("checksums", "array_checksums", {"weights": {"bias": "float32[2] 0a1b2c3d"}}),
    ("files", "file_digests", {"weights/d/0": "70000"}),
    ("code", "code_sources", {"Model": "class Model: ..."}),
    ("held_out", "eval_fingerprint", "b"),
    ("protected", "protected_steps", [1]),
    ("parent", "parent", {"run": "/parent", "id": "c", "step": 1}),
    ("interval", "interval_metrics", {"train/max_loss": 4.0}),
    ("run_id", "run_id", "d"),
    ("assets", "asset_manifest", {"task.json": "e"}),
    ("metrics", "metrics_checksum", {"length": 10, "checksum": "f"}),
]


@pytest.fixture
def metadata():
    return CheckpointMetadata(**{field: value for _, field, value in FORMAT_3_ENTRIES})


def test_write_uses_format_3_keys_in_order(metadata, tmp_path):
    metadata.write(epath.Path(tmp_path))
    content = json.loads((tmp_path / "record.json").read_text())
    del content["digest"]
    assert list(content.items()) == [(key, value) for key, _, value in FORMAT_3_ENTRIES]


def test_read_inverts_write(metadata, tmp_path):
    metadata.write(epath.Path(tmp_path))
    assert CheckpointMetadata.read(epath.Path(tmp_path)) == metadata


def test_read_fills_newer_settings_with_defaults(metadata, tmp_path):
    dataclasses.replace(metadata, settings={"seed": 7}).write(epath.Path(tmp_path))
    actual = CheckpointMetadata.read(epath.Path(tmp_path)).settings
    assert actual == metadata.settings | {"seed": 7}
