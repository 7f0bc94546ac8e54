"""A module for each layer of a stack, whose edits are written back to the stacked arrays.

A stacked array holds one weight of several layers. A layer's row is its slice of the leading axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from crossbeam.errors import InputError
from crossbeam.models.transformer import stacking
from crossbeam.models.transformer.stacking import Slot


class Snapshot(NamedTuple):
    """A module's arrays and structure at one time. An edit replaces an array object."""

    leaves: list[jax.Array]
    structure: jax.tree_util.PyTreeDef

    def has_same_leaves(self, other: "Snapshot") -> bool:
        """Returns whether both snapshots hold the same array objects."""
        return list(map(id, self.leaves)) == list(map(id, other.leaves))


def take_snapshot(module: nnx.Module) -> Snapshot:
    """Returns the current arrays and structure of `module`."""
    return Snapshot(*jax.tree.flatten(module))


class LayerViews:
    """The layers that `Stack.layers` returned, with snapshots from the last synchronization."""

    def __init__(self, layers: list[nnx.Module], stack_snapshot: Snapshot) -> None:
        self.layers = layers
        self.stack_snapshot = stack_snapshot
        self._layer_snapshots = list(map(take_snapshot, layers))

    def write_edits(
        self, stacked_variables: Sequence[stacking.Variable], slots: Sequence[Slot]
    ) -> None:
        """Copies each array that was replaced in a layer into its row of `stacked_variables`.

        Raises:
            InputError: If a layer's modules, attributes or shapes were changed.
        """
        snapshots = list(map(take_snapshot, self.layers))
        for index, (actual, expected) in enumerate(
            zip(snapshots, self._layer_snapshots, strict=True)
        ):
            _validate_structure(index, actual, expected)
        for index, previous in enumerate(self._layer_snapshots):
            if not snapshots[index].has_same_leaves(previous):
                previous_layer = jax.tree.unflatten(previous.structure, previous.leaves)
                _write_layer(index, self.layers[index], previous_layer, stacked_variables, slots)
        self._layer_snapshots = snapshots

    def read_values(self, layers: Sequence[nnx.Module], stack_snapshot: Snapshot) -> None:
        """Gives each view the arrays of its counterpart in `layers`."""
        for view, layer in zip(self.layers, layers, strict=True):
            nnx.update(view, nnx.state(layer))
        self.stack_snapshot = stack_snapshot
        self._layer_snapshots = list(map(take_snapshot, self.layers))


def _write_layer(
    index: int,
    layer: nnx.Module,
    previous_layer: nnx.Module,
    stacked_variables: Sequence[stacking.Variable],
    slots: Sequence[Slot],
) -> None:
    """Copies the arrays that differ from those of `previous_layer` to the rows of layer `index`."""
    for variable, slot in zip(stacked_variables, slots, strict=True):
        layer_indexes = variable.get_metadata()["layers"]
        if index not in layer_indexes:
            continue
        array = stacking.get_attribute(layer, slot.path).get_value()
        if array is not stacking.get_attribute(previous_layer, slot.path).get_value():
            rows = jnp.asarray(variable.get_value())
            variable.set_value(rows.at[layer_indexes.index(index)].set(array))


def _validate_structure(index: int, actual: Snapshot, expected: Snapshot) -> None:
    """Raises InputError if an edit to layer `index` changed more than its weights' values."""
    same_shapes = list(map(jnp.shape, actual.leaves)) == list(map(jnp.shape, expected.leaves))
    if actual.structure != expected.structure or not same_shapes:
        raise InputError(
            f"stack.layers()[{index}] has a changed module, attribute or shape, but only a "
            "weight's value can be edited there, as in `kernel[...] = 0`; to replace a part, set "
            "model.attention, model.mlp or model.layer in the config"
        )
