"""Stores each weight of the layers as one array, with a leading axis over the layers that have it.

One checkpoint therefore suits unrolled, scanned and pipelined runs, and a weight keeps its path
when a part around it is replaced.

Each kind of layer has one module. A weight that several kinds have is stored in the module of the
first, its owner, and is None in the others. Throughout, `kind_indexes` gives each layer's kind.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from crossbeam.config import Model
from crossbeam.models import seeding, weight_paths
from crossbeam.models.transformer.layer import LayerKind
from crossbeam.models.weight_paths import Path
from crossbeam.runtime import prng

type Variable = nnx.Variable[jax.Array]
type LayerVariables = Mapping[int, Variable]  # By the index of their slot.


class Slot(NamedTuple):
    """Where one stacked variable belongs."""

    path: Path  # Relative to a layer.
    kind_indexes: tuple[int, ...]  # The kinds that have the variable. The first is its owner.


class Tie(NamedTuple):
    """Two paths within a layer that refer to one variable. It is stored once, at `source`."""

    alias: Path
    source: Path


def get_attribute(module: Any, path: Path) -> Any:
    """Returns what `module` holds at `path`, through attributes, lists and dicts."""
    for key in path:
        is_item = isinstance(key, int) or isinstance(module, dict)
        module = module[key] if is_item else getattr(module, str(key))
    return module


def _set_attribute(module: nnx.Module, path: Path, value: object) -> None:
    parent = get_attribute(module, path[:-1])
    key = path[-1]
    if isinstance(key, int) or isinstance(parent, dict):
        parent[key] = value
    else:
        setattr(parent, key, nnx.data(value))


def _get_variables(module: nnx.Module) -> dict[Path, Variable]:
    return dict(nnx.to_flat_state(nnx.state(module)))  # type: ignore[arg-type]


def _find_layers(kind_indexes: Sequence[int], selected_kinds: Sequence[int]) -> tuple[int, ...]:
    """Returns the indexes of the layers whose kind is one of `selected_kinds`."""
    return tuple(index for index, kind in enumerate(kind_indexes) if kind in selected_kinds)


def build_kinds(
    config: Model, kinds: Sequence[LayerKind], kind_indexes: Sequence[int], rngs: nnx.Rngs
) -> tuple[list[nnx.Module], tuple[tuple[Tie, ...], ...]]:
    """Returns a module for each kind, whose arrays have a row for each of its layers, and its ties.

    A parameter is seeded from its layer's index and its path within the layer, so neither the
    model's depth nor the other layers' parts affect it.
    """
    key_data = jax.random.key_data(rngs.params())[-2:]
    modules = []
    ties_by_kind = []
    for kind_index, kind in enumerate(kinds):
        layer_indexes = _find_layers(kind_indexes, [kind_index])
        module, ties = _build_kind(config, kind, layer_indexes, key_data)
        modules.append(module)
        ties_by_kind.append(ties)
    return modules, tuple(ties_by_kind)


def _build_kind(
    config: Model, kind: LayerKind, layer_indexes: Sequence[int], key_data: jax.Array
) -> tuple[nnx.Module, tuple[Tie, ...]]:
    """Returns one module with the stacked weights of `layer_indexes`, and its tied weights."""
    ties: list[Tie] = []

    def build_layer(rngs: nnx.Rngs) -> nnx.Module:
        layer = kind.build_layer(config, rngs)
        ties.extend(_find_ties(layer))
        return layer

    build_layers = jax.vmap(functools.partial(seeding.build_seeded, build_layer))
    module = jax.jit(build_layers)(prng.fold_in(key_data, jnp.array(layer_indexes)))
    # A pytree has no shared leaves, so `vmap` has returned a copy at each path of a tie.
    for tie in ties:
        _set_attribute(module, tie.alias, None)
    _add_layer_axes(module)
    return module, tuple(ties)


def _find_ties(layer: nnx.Module) -> list[Tie]:
    """Returns the ties among parameters. A shared random stream is stored at each of its paths."""
    first_paths: dict[int, Path] = {}
    ties = []
    for path, node in weight_paths.iterate_attributes(layer):
        if not isinstance(node, nnx.Param):
            continue
        first_path = first_paths.setdefault(id(node), path)
        if first_path != path:
            ties.append(Tie(alias=path, source=first_path))
    return ties


def _add_layer_axes(module: nnx.Module) -> None:
    """Names the leading axis of each newly stacked variable "layers"."""
    for path, variable in _get_variables(module).items():
        if not isinstance(variable, nnx.Variable):  # A bare array is a constant.
            variable = nnx.Variable(variable)
            _set_attribute(module, path, variable)
        metadata = variable.get_metadata()
        if "layers" not in metadata:
            axes = metadata.get("axes", (None,) * (variable.ndim - 1))
            variable.set_metadata(axes=("layers", *axes))


def merge_kinds(modules: Sequence[nnx.Module], kind_indexes: Sequence[int]) -> tuple[Slot, ...]:
    """Moves the rows of each variable that several kinds have into its owner, in place.

    Variables are merged if they have the same path, shape and type. Each variable's metadata
    `layers` then lists the layer of each of its rows.

    Returns:
        A slot for each stacked variable.
    """
    variables_by_signature: dict[tuple[Path, tuple[int, ...], type], dict[int, Variable]] = {}
    for kind_index, module in enumerate(modules):
        for path, variable in _get_variables(module).items():
            signature = (path, variable.shape[1:], type(variable))
            variables_by_signature.setdefault(signature, {})[kind_index] = variable
    slots = []
    for (path, _, _), variables in variables_by_signature.items():
        slot = Slot(path, tuple(variables))
        owner, *other_kinds = slot.kind_indexes
        layer_indexes = _find_layers(kind_indexes, slot.kind_indexes)
        variables[owner].set_metadata(layers=layer_indexes)
        if other_kinds:
            rows = {kind: iter(jnp.unstack(variable[...])) for kind, variable in variables.items()}
            ordered_rows = [next(rows[kind_indexes[index]]) for index in layer_indexes]
            variables[owner].set_value(jnp.stack(ordered_rows))
        for kind in other_kinds:
            _set_attribute(modules[kind], path, None)
        slots.append(slot)
    return tuple(slots)


def separate_kinds(
    modules: Sequence[nnx.Module], slots: Sequence[Slot], kind_indexes: Sequence[int]
) -> list[nnx.Module]:
    """Returns a copy of each kind's module that holds its own rows. It inverts `merge_kinds`."""
    stacked_variables = get_stacked_variables(modules, slots)
    variables_by_layer = list(split_by_layer(stacked_variables, slots, kind_indexes))
    separated_modules = []
    for kind_index, module in enumerate(modules):
        rows = [variables_by_layer[index] for index in _find_layers(kind_indexes, [kind_index])]
        variables = jax.tree.map(lambda *arrays: jnp.stack(arrays), *rows)
        separated_modules.append(assemble_layer(module, slots, variables))
    return separated_modules


def map_over_layers(
    module: nnx.Module, layer_count: int, transform: Callable[[nnx.Module], None]
) -> nnx.Module:
    """Returns an unmerged `module` after `transform`, which edits a single layer in place."""

    def transform_layer(layer: nnx.Module) -> nnx.Module:
        transform(layer)
        return layer

    transformed_module = jax.vmap(transform_layer, axis_size=layer_count)(module)
    _add_layer_axes(transformed_module)
    return transformed_module


def get_stacked_variables(modules: Sequence[nnx.Module], slots: Sequence[Slot]) -> list[Variable]:
    """Returns each slot's variable, from its owner among `modules`."""
    variables_by_kind = [_get_variables(module) for module in modules]
    return [variables_by_kind[slot.kind_indexes[0]][slot.path] for slot in slots]


def slice_layers(
    stacked_variables: Sequence[Variable],
    slots: Sequence[Slot],
    kind_indexes: Sequence[int],
    start: int,
    stop: int,
) -> list[Variable]:
    """Returns each variable's rows for the layers in `range(start, stop)`."""
    if (start, stop) == (0, len(kind_indexes)):
        return list(stacked_variables)

    def slice_variable(slot: Slot, variable: Variable) -> Variable:
        start_row = len(_find_layers(kind_indexes[:start], slot.kind_indexes))
        stop_row = len(_find_layers(kind_indexes[:stop], slot.kind_indexes))
        return jax.tree.map(lambda array: array[start_row:stop_row], variable)

    return list(map(slice_variable, slots, stacked_variables))


def unstack_tree[Tree](tree: Tree) -> list[Tree]:
    """Returns one pytree for each index of the leading axis of the leaves of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    rows_by_leaf = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, rows) for rows in zip(*rows_by_leaf, strict=True)]


def split_by_layer(
    stacked_variables: Sequence[Variable], slots: Sequence[Slot], kind_indexes: Sequence[int]
) -> Iterator[LayerVariables]:
    """Yields the variables of each layer in turn."""
    rows = [iter(unstack_tree(variable)) for variable in stacked_variables]
    for kind_index in kind_indexes:
        yield {
            slot_index: next(rows[slot_index])
            for slot_index, slot in enumerate(slots)
            if kind_index in slot.kind_indexes
        }


def assemble_layer(
    module: nnx.Module, slots: Sequence[Slot], variables: LayerVariables, ties: Sequence[Tie] = ()
) -> nnx.Module:
    """Returns a copy of a kind's `module` that holds `variables`, with `ties` restored."""
    layer = jax.tree.map(lambda leaf: leaf, module)
    for slot_index, variable in variables.items():
        _set_attribute(layer, slots[slot_index].path, variable)
    restore_ties(layer, ties)
    return layer


def restore_ties(layer: nnx.Module, ties: Sequence[Tie]) -> None:
    """Makes the alias of each tie refer to the variable at its source."""
    for tie in ties:
        _set_attribute(layer, tie.alias, get_attribute(layer, tie.source))
