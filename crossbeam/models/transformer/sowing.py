"""Passes auxiliary losses and statistics from inside a layer to the train step.

A part calls `sow`. The layer loop collects each layer's values, so that they can leave its `jit`
and `scan` as outputs, and sows them again for the train step's collector.

A part is the module that `model.attention`, `model.mlp` or `model.layer` sets.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from crossbeam.models.transformer.context import Context

SownValues = dict[str, jax.Array]
LOSS_PREFIX = "loss/"


class _Collector(NamedTuple):
    values_by_name: dict[str, list[jax.Array]]
    context: Context | None  # That of the layer that is being called, if one is.


_collector = contextvars.ContextVar[_Collector]("collector")


def sow(name: str, value: jax.typing.ArrayLike, vector: bool = False) -> None:
    """Reports the mean of `value` from inside a transformer's part. It acts only in training.

    >>> sow("loss/activation", 0.01 * jnp.square(jnp.ones((2, 5, 8))))

    Args:
        name: A name that starts with `loss/` is summed over the layers and added to the loss. Any
            other is logged for each layer, as `train/NAME/layer_0` and so on.
        value: A value for each token or each sequence, so that neither the mesh nor gradient
            accumulation changes the mean. If its first axes are batch x length, each row's mean
            leaves out padding.
        vector: Whether to keep the last axis, and log its smallest and largest entries.
    """
    collector = _collector.get(None)
    if collector is None:
        return
    array = jnp.asarray(value, jnp.float32)
    averaged_shape = array.shape[:-1] if vector else array.shape
    context = collector.context
    if context is not None and averaged_shape[:2] == context.is_padding.shape:
        array = context.average_tokens(array)
    averaged_axes = tuple(range(array.ndim - 1 if vector else array.ndim))
    collector.values_by_name.setdefault(name, []).append(array.mean(averaged_axes))


@contextlib.contextmanager
def collect_sown_values(context: Context | None = None) -> Iterator[SownValues]:
    """Yields a dict that, once the `with` block ends, holds what was sown inside the block.

    If a name was sown several times, losses are summed and other values are averaged.

    Args:
        context: Around a layer's call, the layer's context, which identifies padding.
    """
    values_by_name: dict[str, list[jax.Array]] = {}
    sown_values: SownValues = {}
    token = _collector.set(_Collector(values_by_name, context))
    try:
        yield sown_values
    finally:
        _collector.reset(token)
    for name, values in values_by_name.items():
        total = sum(values[1:], values[0])
        sown_values[name] = total if name.startswith(LOSS_PREFIX) else total / len(values)


def sow_layer_values(values_by_layer: Sequence[Mapping[str, jax.Array]]) -> None:
    """Sows each layer's collected values again, with the layer's index in each statistic's name."""
    for index, sown_values in enumerate(values_by_layer):
        for name, value in sown_values.items():
            full_name = name if name.startswith(LOSS_PREFIX) else f"{name}/layer_{index}"
            sow(full_name, value, vector=value.ndim > 0)
