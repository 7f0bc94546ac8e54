"""Computes the per-layer norms of the gradient, the weights and the update, for `log_norms`."""

import collections
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from crossbeam.experiment.model_spec import ModelSpec
from crossbeam.storage.train_state import Arrays


def compute_norms_by_layer(
    model_spec: ModelSpec, layer_count: int, trees: Mapping[str, Arrays]
) -> Arrays:
    """Returns the L2 norms of each tree, grouped by layer and by module.

    Args:
        model_spec: Identifies the weights that are stacked over layers.
        layer_count: The number of layers in the model.
        trees: Arrays by weight path, under a metric name such as `grad_norm`.

    Returns:
        For each metric name, `NAME/layer` is a vector with an element for each layer. The other
        weights have a scalar for each module, such as `NAME/tokens`.
    """
    squared_norms: dict[str, jax.Array | float] = collections.defaultdict(float)
    for metric_name, tree in trees.items():
        for path, array in tree.items():
            squares = jnp.square(array.astype(jnp.float32))
            layer_indexes = model_spec.layer_indexes.get(path)
            if layer_indexes is None:
                module_path = path.rpartition("/")[0] or path
                squared_norms[f"{metric_name}/{module_path}"] += squares.sum()
                continue
            sum_per_layer = squares.sum(tuple(range(1, array.ndim)))
            squared_norms[f"{metric_name}/layer"] += (
                jnp.zeros(layer_count).at[jnp.array(layer_indexes)].set(sum_per_layer)
            )
    return {name: jnp.sqrt(total) for name, total in squared_norms.items()}
