"""Seeds each parameter from its path, so that adding or removing one leaves the others unchanged.

A constructor draws keys before its parameters have paths. It is therefore traced, each key that
it samples from is followed to the parameter that the sample ends in, and the trace is evaluated
with that key replaced by a hash of the seed and the parameter's path.
"""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from crossbeam.models import weight_paths
from crossbeam.models.dataflow import Graph, Operation, Value
from crossbeam.runtime import prng
from crossbeam.storage.content_hash import hash_json

# Constructors see this implementation, since parts of `jax.random` accept no other.
DEFAULT_IMPLEMENTATION = "threefry2x32"
SAMPLE_PRIMITIVE = "random_bits"
KEY_DATA_PRIMITIVE = "random_unwrap"


class SelfSeeding:
    """Marks a module that takes one key's data and calls `build_seeded` for its own parameters.

    That key is seeded from the module's path, so it doesn't depend on the parameters inside.
    """


class _SeedPaths(NamedTuple):
    """The paths from which the keys behind one variable are seeded."""

    variable_path: str
    key_data_path: str  # The enclosing `SelfSeeding` module's path, or else `variable_path`.


def build_seeded[M: nnx.Module](build: Callable[[nnx.Rngs], M], key_data: jax.Array) -> M:
    """Returns `build(rngs)`, with each variable's randomness derived from its path.

    Variables that share a sample, or that sample from one key, remain equal. Their seed comes from
    the variable that the others are computed from, or else from the first that was assigned.

    Args:
        build: A constructor. It is called once, with tracers.
        key_data: The seed, as two uint32 words.
    """
    traces = []

    def build_leaves(key: jax.Array) -> list[jax.Array]:
        module = build(nnx.Rngs(key))
        graph_definition, state = nnx.split(module)
        leaves, structure = jax.tree.flatten(state)
        traces.append((graph_definition, structure, _find_seed_paths(module, leaves)))
        return leaves

    root_key = jax.random.wrap_key_data(key_data, impl=DEFAULT_IMPLEMENTATION)
    graph = Graph(jax.make_jaxpr(build_leaves)(root_key))
    ((graph_definition, structure, seed_paths),) = traces
    stream_names = _assign_stream_names(graph, seed_paths)

    def replace_key(operation: Operation, value: Value, array: jax.Array) -> jax.Array:
        if value not in stream_names or not _is_sampler(operation):
            return array
        stream_data = _derive_key_data(key_data, stream_names[value], array)
        is_hashed = operation.name == SAMPLE_PRIMITIVE
        implementation = prng.MURMUR_PRNG if is_hashed else DEFAULT_IMPLEMENTATION
        return jax.random.wrap_key_data(stream_data, impl=implementation)

    leaves = graph.evaluate([root_key], replace_key)
    return nnx.merge(graph_definition, jax.tree.unflatten(structure, leaves))


def hash_name(name: str) -> np.ndarray:
    """Returns two uint32 words that depend only on `name`."""
    return np.frombuffer(bytes.fromhex(hash_json(name)), "<u4", count=2)


def _find_seed_paths(module: nnx.Module, leaves: list[jax.Array]) -> dict[int, _SeedPaths]:
    """Returns each variable's `_SeedPaths` by its index in `leaves`, in order of assignment."""
    indexes = {id(leaf): index for index, leaf in enumerate(leaves)}
    scopes: list[weight_paths.Path] = []
    seed_paths: dict[int, _SeedPaths] = {}
    for path, node in weight_paths.iterate_attributes(module):
        if isinstance(node, SelfSeeding):
            scopes.append(path)
        if not isinstance(node, nnx.Variable | jax.Array) or isinstance(node, nnx.RngState):
            continue
        scope = next((scope for scope in scopes if path[: len(scope)] == scope), path)
        paths = _SeedPaths("/".join(map(str, path)), "/".join(map(str, scope)))
        for leaf in jax.tree.leaves(node):
            if id(leaf) in indexes:
                seed_paths.setdefault(indexes[id(leaf)], paths)
    return seed_paths


def _is_sampler(operation: Operation) -> bool:
    """Returns whether `operation` computes numbers from its keys, and not only further keys."""
    return not all(value.is_key for value in operation.outputs)


def _find_derived_keys(graph: Graph) -> set[Value]:
    """Returns the root key and every key that is split, folded or indexed from it."""
    derived_keys = set(graph.inputs)
    for operation in graph.operations:
        if not derived_keys.isdisjoint(operation.inputs):
            derived_keys.update(value for value in operation.outputs if value.is_key)
    return derived_keys


def _assign_operations(
    graph: Graph, seed_paths: Mapping[int, _SeedPaths]
) -> dict[Operation, _SeedPaths]:
    """Returns, for each operation, the first variable that it feeds through no other variable."""
    variable_values = {graph.outputs[index] for index in seed_paths}
    assignments: dict[Operation, _SeedPaths] = {}
    for index, paths in seed_paths.items():
        pending = [graph.outputs[index]]
        while pending:
            operation = pending.pop().producer
            if operation is not None and operation not in assignments:
                assignments[operation] = paths
                pending += [value for value in operation.inputs if value not in variable_values]
    return assignments


def _assign_stream_names(graph: Graph, seed_paths: Mapping[int, _SeedPaths]) -> dict[Value, str]:
    """Returns a distinct name for each key that a variable's value is sampled from."""
    derived_keys = _find_derived_keys(graph)
    assignments = _assign_operations(graph, seed_paths)
    stream_counts = collections.Counter[str]()
    names: dict[Value, str] = {}
    for operation in graph.operations:
        if operation not in assignments or not _is_sampler(operation):
            continue
        paths = assignments[operation]
        path = paths.key_data_path if operation.name == KEY_DATA_PRIMITIVE else paths.variable_path
        for value in operation.inputs:
            if value in derived_keys and value not in names:
                names[value] = f"{path}:{stream_counts[path]}"
                stream_counts[path] += 1
    return names


def _derive_key_data(root_data: jax.Array, name: str, original_keys: jax.Array) -> jax.Array:
    """Returns the key data that replaces `original_keys`, which has axes under `jax.vmap`.

    Along each axis, a key is seeded from its index, unless it is a copy of the first key.
    """
    key_data = root_data ^ hash_name(name)
    for axis in range(original_keys.ndim):
        original_data = jax.random.key_data(original_keys)
        is_copy = (original_data == jax.lax.slice_in_dim(original_data, 0, 1, axis=axis)).all(-1)
        indexes = jax.lax.broadcasted_iota(jnp.uint32, original_keys.shape, axis)
        key_data = prng.fold_in(key_data, jnp.where(is_copy, 0, indexes))
    return key_data
