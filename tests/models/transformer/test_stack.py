"""How a stack stores its layers' weights, and which parts and meshes it rejects.

A part is the module that `model.attention`, `model.mlp` or `model.layer` sets.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.model_setups import load_example_class
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam import InputError
from crossbeam.config import Model
from crossbeam.models.language_model import LanguageModel

Alibi = load_example_class("alibi", "Alibi")
SwitchMLP = load_example_class("switch_mlp", "SwitchMLP")


def create_stack(**parts):
    return LanguageModel(Model(layers=3, width=8, heads=2, **parts), 11, 4, nnx.Rngs(0)).stack


@pytest.fixture(scope="module")
def mixed_stack():
    return create_stack(attention=(None, Alibi), mlp=(None, None, SwitchMLP))


def test_custom_parts_keep_the_values_of_builtin_weights(mixed_stack):
    actual = [layer.attention.query.kernel[...] for layer in mixed_stack.layers()]
    expected = [layer.attention.query.kernel[...] for layer in create_stack().layers()]
    np.testing.assert_array_equal(actual, expected)


def test_first_block_stacks_a_weight_over_all_layers_that_have_it(mixed_stack):
    assert len(mixed_stack.block.attention.query.kernel[...]) == 3
    assert len(mixed_stack.block.mlp.up.kernel[...]) == 2


class CallCountingMlp(crossbeam.MLP):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, context):
        self.calls[...] += 1
        return x


class FlaxSowingMlp(crossbeam.MLP):
    def __call__(self, x, context):
        self.sow(nnx.Intermediate, "mean", x.mean())
        return x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__mlp": CallCountingMlp}, "changed its mlp/calls"),
        ({"model__mlp": FlaxSowingMlp}, "changed its mlp/mean.*use crossbeam.sow"),
        ({"model__mlp": "SwitchMLP"}, "takes a class like crossbeam.MLP"),
        ({"model__window": (1, 2, 3)}, "pattern of 3, for 2 layer"),
    ],
)
def test_invalid_part_is_rejected(tmp_path, text, changes, message):
    with pytest.raises(InputError, match=message):
        crossbeam.train(make_tiny_config(text, **changes), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh__expert": 2}, "this model has none"),
        ({"mesh__expert": 2, "model__experts": 3}, "3 experts are not divisible"),
        ({"mesh__context": 4}, "2 heads are not divisible"),
        ({"mesh__context": 2, "data__seq_len": 15}, "15 tokens in a row are not divisible"),
        ({"mesh__pipeline": 2, "model__mlp": (None, SwitchMLP)}, "same kinds of layer"),
        (
            {"mesh__pipeline": 2, "model__experts": 2, "model__dense_layers": 1},
            "same kinds of layer",
        ),
    ],
)
def test_incompatible_mesh_is_rejected(tmp_path, text, changes, message):
    with pytest.raises(InputError, match=message):
        crossbeam.train(make_tiny_config(text, **changes), tmp_path)
