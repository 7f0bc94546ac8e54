"""Exports as ONNX."""

import jax
import numpy as np
import pytest
from support.tiny_configs import make_tiny_config
from support.toy_workloads import RegressionWorkload, make_toy_config

import crossbeam

pytestmark = pytest.mark.slow


class HostCallbackWorkload(RegressionWorkload):
    def serving_inputs(self, rows):
        return {"x": np.ones((rows, 8), np.float32)}

    def serve(self, model, inputs):
        return jax.pure_callback(np.sin, inputs["x"], inputs["x"])


def test_export_with_ngrams_and_qk_norm_matches_model(tmp_path, text):
    import onnxruntime

    config = make_tiny_config(text, model__ngrams=3, model__qk_norm=True)
    run = crossbeam.train(config, tmp_path / "run")
    run.export("onnx", tmp_path / "model.onnx")
    token_ids = np.arange(35, dtype=np.int32).reshape(5, 7)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"input_ids": token_ids})
    np.testing.assert_allclose(logits, run.model(token_ids), atol=1e-4)


def test_unconvertible_operation_is_named(tmp_path):
    run = crossbeam.train(make_toy_config(HostCallbackWorkload, steps=0), tmp_path / "run")
    with pytest.raises(crossbeam.InputError, match="can't convert.*pure_callback"):
        run.export("onnx", tmp_path / "model.onnx")
