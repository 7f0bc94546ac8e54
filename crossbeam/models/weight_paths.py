"""The path under which each weight and module of a model is stored, and matched by settings."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
from flax import nnx

Path = tuple[str | int, ...]
PART_NAMES = ("attention", "mlp")


def iterate_attributes(
    node: object, path: Path = (), ancestor_ids: frozenset[int] = frozenset()
) -> Iterator[tuple[Path, object]]:
    """Yields `node` and everything that it holds, depth first and in order of assignment.

    Unlike NNX's traversals, this doesn't sort attributes, and yields a shared node at every path.
    """
    if id(node) in ancestor_ids:
        return
    yield path, node
    for name, child in _get_children(node).items():
        yield from iterate_attributes(child, (*path, name), ancestor_ids | {id(node)})


def _get_children(node: object) -> Mapping[str | int, object]:
    if isinstance(node, nnx.Variable | jax.Array):
        return {}
    if isinstance(node, nnx.Pytree):
        return {name: child for name, child in vars(node).items() if "_pytree__" not in name}
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children if path}


def create_path_formatter(model: nnx.Module) -> Callable[[Sequence[Hashable]], str]:
    """Returns a function from an NNX path in `model` to its stored form, joined with slashes.

    The attributes that a layer's part lists in `stored_in_layer` are stored without the part's
    name: stack/block/attention/query/kernel becomes stack/block/query/kernel.
    """
    shortened_prefixes = {
        (*path, attribute)
        for path, module in nnx.iter_modules(model)
        if _is_part_path(path)
        for attribute in getattr(module, "stored_in_layer", ())
    }

    def format_path(path: Sequence[Hashable]) -> str:
        keys = [
            key
            for index, key in enumerate(path)
            if index == len(path) - 1 or tuple(path[: index + 2]) not in shortened_prefixes
        ]
        return "/".join(map(str, keys))

    return format_path


def _is_part_path(path: Sequence[Hashable]) -> bool:
    """Returns whether `path` leads to the attention or the MLP of one of a stack's blocks."""
    return len(path) > 1 and str(path[-2]).startswith("block") and path[-1] in PART_NAMES
