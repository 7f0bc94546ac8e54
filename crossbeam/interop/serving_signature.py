"""The signature that the ONNX and StableHLO exports share."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

type ServingInputs = Mapping[str, np.ndarray]
# Maps a batch of named inputs to logits. It closes over the model's weights.
type ServingFunction = Callable[[ServingInputs], jax.Array | np.ndarray]

BATCH_AXIS = "batch"
LENGTH_AXIS = "length"


def get_symbolic_shapes(
    example_inputs: ServingInputs, max_length: int | None
) -> dict[str, list[int | str]]:
    """Returns the shape of each input, with a name in place of each variable size.

    The first axis is always variable. The last one is too if there is a `max_length`.

    >>> get_symbolic_shapes({"input_ids": np.zeros((2, 5))}, max_length=16)
    {'input_ids': ['batch', 'length']}
    """
    shapes = {}
    for name, array in example_inputs.items():
        shape: list[int | str] = [BATCH_AXIS, *array.shape[1:]]
        if max_length:
            shape[-1] = LENGTH_AXIS
        shapes[name] = shape
    return shapes
