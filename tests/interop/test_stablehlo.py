"""Exports as StableHLO."""

import jax
import numpy as np
import pytest
from support.tiny_configs import make_tiny_config

import crossbeam


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    llama = {"model__activation": "silu", "model__gated": True, "model__kv_heads": 1}
    return crossbeam.train(make_tiny_config(text, **llama), tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def export_path(tmp_path_factory, run):
    path = tmp_path_factory.mktemp("stablehlo") / "model"
    run.export("stablehlo", path)
    return path


def test_export_accepts_any_batch_size_and_length(run, export_path):
    exported = jax.export.deserialize(bytearray(export_path.read_bytes()))
    token_ids = np.arange(35, dtype=np.int32).reshape(5, 7)
    np.testing.assert_allclose(exported.call(input_ids=token_ids), run.model(token_ids), atol=1e-4)


def test_export_does_not_overwrite_existing_file(run, export_path):
    with pytest.raises(crossbeam.InputError, match="exists"):
        run.export("stablehlo", export_path)
