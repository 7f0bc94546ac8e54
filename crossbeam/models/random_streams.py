"""Seeds the NNX random streams that a model holds, such as dropout's, for one step.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from crossbeam.models import seeding
from crossbeam.storage.assets import Assets

ASSET_NAME = "random_streams.json"


class StreamSeed(NamedTuple):
    """What distinguishes one stream from the model's other streams."""

    identifier: int
    shape: tuple[int, ...]
    layer_indexes: tuple[int, ...] | None = None  # For a stream with a row for each of some layers.

    def create_keys(self, step_key: jax.Array) -> jax.Array:
        """Returns the stream's keys for the step that has `step_key`."""
        key = jax.random.fold_in(step_key, np.uint32(self.identifier))
        if self.layer_indexes is None:
            return jax.random.split(key, self.shape)
        layer_keys = jax.random.split(key, (max(self.layer_indexes) + 1, *self.shape[1:]))
        return layer_keys[np.array(self.layer_indexes)]


def mark_new_run(assets: Assets) -> None:
    """Records in a new run's `assets` that its streams are seeded from their paths."""
    assets.write_json(ASSET_NAME, {"seeded_by": "path"})


def is_seeded_by_path(assets: Assets) -> bool:
    """Returns whether `mark_new_run` marked the run. A run of format 2 or earlier has no mark."""
    return ASSET_NAME in assets


def get_stream_seeds(variables: Mapping[str, object], seeds_by_path: bool) -> dict[str, StreamSeed]:
    """Returns a seed for each random stream among a model's `variables`, by path.

    Args:
        variables: All of the model's variables, in order.
        seeds_by_path: The result of `is_seeded_by_path`. If False, a stream is identified by its
            index among `variables`, as an older run's must be, or a resume would change its
            dropout masks.
    """
    seeds = {}
    for index, (path, variable) in enumerate(variables.items()):
        if not isinstance(variable, nnx.RngKey):
            continue
        if not seeds_by_path:
            seeds[path] = StreamSeed(index, variable.shape)
            continue
        layer_indexes = variable.get_metadata().get("layers")
        # The number after `block` depends on the other layers' parts.
        stable_path = re.sub(r"/block\d+/", "/block/", path, count=1) if layer_indexes else path
        identifier = int(seeding.hash_name(stable_path)[0])
        seeds[path] = StreamSeed(identifier, variable.shape, layer_indexes)
    return seeds
