"""BERT crops and packs rows only if its custom parts give the same scores either way.

A part is the module that `model.attention`, `model.mlp` or `model.layer` sets.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.datasets import write_table
from support.mixing_parts import call_missing_kernel, create_mixer
from support.model_setups import create_setup
from support.tiny_configs import make_classifier_config


def create_classifier_setup(directory, mix):
    path = write_table(directory / "table.csv", [["a", "yes"], ["b", "no"]])
    return create_setup(make_classifier_config(path, model__mlp=create_mixer(mix), data__holdout=0))


def average_row(x, context):
    return x.mean(1, keepdims=True)


def sum_all_texts(x, context):
    is_token = context.visible(x.shape[1]).any(2)[:, 0, :, None]
    return jnp.where(is_token, x, 0).sum(1, keepdims=True)


def average_same_text(x, context):
    is_same_text = context.visible(x.shape[1])[:, 0]
    return (is_same_text @ x) / jnp.maximum(1, is_same_text.sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("mix", "can_crop", "can_pack"),
    [(average_row, False, False), (sum_all_texts, True, False), (average_same_text, True, True)],
)
def test_scores_are_independent_of_batching(tmp_path, mix, can_crop, can_pack):
    setup = create_classifier_setup(tmp_path, mix)
    setup.validate()
    rng = np.random.default_rng(0)
    specs = setup.model_spec.weight_specs
    weights = {path: jnp.float32(rng.normal(0, 0.5, spec.shape)) for path, spec in specs.items()}
    model = setup.model_spec.build_standalone_model(weights)
    assert (model.can_crop, model.can_pack) == (can_crop, can_pack)
    compute_scores = jax.jit(type(model).__call__, static_argnums=3)
    tokens = np.where(np.arange(16) < np.array([[3], [6]]), rng.integers(99, size=(2, 16)), -1)
    segments = np.zeros_like(tokens)
    expected = compute_scores(model, tokens, segments, 0)
    cropped_scores = compute_scores(model, tokens[:, :8], segments[:, :8], 0)
    np.testing.assert_allclose(cropped_scores, expected, atol=1e-4)
    packed_scores = compute_scores(model, tokens, segments, 12)
    np.testing.assert_allclose(packed_scores, expected, atol=1e-4)


def test_part_that_fails_to_compile_does_not_raise(tmp_path):
    create_classifier_setup(tmp_path, call_missing_kernel)
