"""Pipeline parallelism: all stages run at once, each on a different microbatch.

The stages are a `vmap`, and a roll along the stage axis passes each microbatch on. XLA's
partitioner turns that roll into point-to-point sends.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from crossbeam.runtime.mesh_layout import constrain_sharding, get_current_layout

# Each stage is idle for (stages - 1) / (microbatches + stages - 1) of the time.
MAX_MICROBATCHES_PER_STAGE = 4


def run_pipeline[Carry, Layers, Means](
    run_stage: Callable[[Carry, Layers, jax.Array | None], tuple[Carry, Means]],
    inputs: Carry,
    layers: Layers,
    key: jax.Array | None,
) -> tuple[Carry, Means]:
    """Applies all layers to `inputs`, with each stage holding a contiguous range of the layers.

    Args:
        run_stage: Applies one stage's layers, as `run_stage(inputs, layers, key)`. It returns the
            new inputs, and a pytree of means over its microbatch.
        inputs: A pytree of arrays whose first axis is the batch.
        layers: A pytree of arrays whose first axis indexes layers.
        key: The dropout key, or None.

    Returns:
        The last stage's output, and the means over the batch with a leading stage axis.
    """
    layout = get_current_layout()
    stage_count = layout.get_shard_count("layers")
    batch_size = len(jax.tree.leaves(inputs)[0])
    microbatch_count = _choose_microbatch_count(
        batch_size, layout.get_shard_count("batch"), stage_count
    )
    layers_by_stage = jax.tree.map(lambda x: x.reshape(stage_count, -1, *x.shape[1:]), layers)

    def split_into_steps(x: jax.Array) -> jax.Array:
        """Returns the microbatches, followed by copies of the last one while the stages drain."""
        # A microbatch takes every n-th row, so that each row stays on its device.
        microbatches = x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1)
        padding = [(0, stage_count - 1)] + [(0, 0)] * (microbatches.ndim - 1)
        return jnp.pad(microbatches, padding, mode="edge")

    def run_step(
        stage_outputs: Carry, step_inputs: tuple[Carry, jax.Array]
    ) -> tuple[Carry, tuple[Carry, Means]]:
        microbatch, step = step_inputs
        keys = None if key is None else jax.random.split(jax.random.fold_in(key, step), stage_count)
        stage_inputs = jax.tree.map(_shift_stage_inputs, stage_outputs, microbatch)
        run_stages = jax.vmap(run_stage, spmd_axis_name=layout.get_mesh_axes("layers"))
        stage_outputs, means = run_stages(stage_inputs, layers_by_stage, keys)
        return stage_outputs, (stage_outputs, means)

    def gather_final_outputs(x: jax.Array) -> jax.Array:
        """Returns the last stage's valid outputs, in the batch's original order."""
        return x[stage_count - 1 :, -1].swapaxes(0, 1).reshape(batch_size, *x.shape[3:])

    def average_active_steps(x: jax.Array) -> jax.Array:
        """Returns each stage's mean over the steps in which it had a real microbatch."""
        return jnp.stack(
            [x[stage : stage + microbatch_count, stage].mean(0) for stage in range(stage_count)]
        )

    microbatches: Carry = jax.tree.map(split_into_steps, inputs)
    # Until its first microbatch arrives, a stage computes on a copy that passes no gradient.
    placeholders: Carry = jax.tree.map(
        lambda x: jnp.broadcast_to(x[0], (stage_count, *x.shape[1:])), microbatches
    )
    placeholders = jax.lax.stop_gradient(placeholders)
    steps = jnp.arange(microbatch_count + stage_count - 1)
    _, results = jax.lax.scan(run_step, placeholders, (microbatches, steps))
    outputs, means = results
    return jax.tree.map(gather_final_outputs, outputs), jax.tree.map(average_active_steps, means)


def _choose_microbatch_count(batch_size: int, batch_shard_count: int, stage_count: int) -> int:
    """Returns the largest permitted count that divides both the batch and each device's rows."""
    rows_per_device = max(1, batch_size // batch_shard_count)
    return max(
        count
        for count in range(1, MAX_MICROBATCHES_PER_STAGE * stage_count + 1)
        if rows_per_device % count == 0 and batch_size % count == 0
    )


def _shift_stage_inputs(stage_outputs: jax.Array, microbatch: jax.Array) -> jax.Array:
    """Returns `microbatch` for the first stage, and its predecessor's output for each other."""
    is_first_stage = jax.lax.broadcasted_iota(jnp.int32, stage_outputs.shape, 0) == 0
    stage_inputs = jnp.where(is_first_stage, microbatch, jnp.roll(stage_outputs, 1, 0))
    axes = ("layers", "batch", "length")[: stage_inputs.ndim]
    return constrain_sharding(stage_inputs, *axes)
