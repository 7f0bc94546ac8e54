"""Edits to the modules that `Stack.layers` returns reach the stacked weights.

A stacked array holds one weight of several layers. A layer's row is its slice of the leading axis.
"""

import gc
import weakref

import numpy as np
import pytest
from flax import nnx
from support.tiny_models import create_random_module

from crossbeam import InputError
from crossbeam.config import Model
from crossbeam.models.transformer.stack import Stack


@pytest.fixture
def stack():
    """Three layers of width 8. The first has a dense MLP, and the others have two experts."""
    return create_random_module(
        lambda: Stack(Model(3, 8, 2, experts=2, dense_layers=1), nnx.Rngs(0))
    )


def test_layer_edit_changes_only_its_slice_of_the_stacked_weight(stack):
    expected = np.array(stack.block1.mlp.down.kernel[...])
    expected[1] = 0  # The first layer has no experts, so this row is the third layer's.
    stack.layers()[2].mlp.down.kernel[...] = 0
    stack.apply_layer_edits()
    np.testing.assert_array_equal(stack.block1.mlp.down.kernel[...], expected)


def test_view_reflects_later_edits_to_the_stack(stack):
    layer = stack.layers()[1]
    layer.attention.query.kernel[...] = 0
    stack.apply_layer_edits()
    stack.block.attention.query.kernel[...] = 1
    stack.apply_layer_edits()
    assert (layer.attention.query.kernel[...] == 1).all()
    layer.attention.query.kernel[...] *= 2
    np.testing.assert_array_equal(stack.copy_layers()[1].attention.query.kernel[...], 2)
    np.testing.assert_array_equal(stack.block.attention.query.kernel[:, 0, 0], [1, 2, 1])


def test_structural_edit_is_rejected(stack):
    stack.layers()[1].mlp = None
    with pytest.raises(InputError, match=r"layers\(\)\[1\] has a changed module"):
        stack.apply_layer_edits()


def test_views_are_freed_with_their_stack():
    stack = create_random_module(lambda: Stack(Model(1, 8, 2), nnx.Rngs(0)))
    reference = weakref.ref(stack.layers()[0])
    del stack
    gc.collect()
    assert reference() is None
