"""The training step: gradients, clipping, and an update that is skipped if it isn't finite."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.experiment import state_updates
from crossbeam.experiment.gradients import compute_gradients
from crossbeam.experiment.loss_terms import is_loss, is_reported
from crossbeam.experiment.metrics import gradient_statistics
from crossbeam.experiment.model_spec import ModelSpec
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.runtime.autotuning import JittedFunction
from crossbeam.storage.train_state import Arrays, PyTree, TrainState
from crossbeam.workload import Batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainStepConfig(ComponentConfig):
    """The settings that are compiled into the training step, besides the optimizer's."""

    max_grad_norm: float = from_setting("optimizer.clip")
    ema_decay: float = from_setting("optimizer.ema")
    peak_lr: float = from_setting("optimizer.lr")
    log_norms: bool = from_setting("log_norms")
    layer_count: int = from_setting("model.layers")


def create_train_step(setup: RunSetup, config: TrainStepConfig) -> JittedFunction:
    """Returns the jitted function `(state, batch, key_data, lr_scale=1.0) -> (state, metrics)`.

    It donates `state`. `lr_scale` is the schedule's factor on the learning rate. It is an argument
    and not a traced constant, so runs with different `steps` or `optimizer.schedule` compile the
    same executable, and give bitwise-identical results for equal inputs.
    """

    # XLA names the program `jit_step` after this function, in profiles and in cache keys.
    def step(
        model_spec: ModelSpec,
        state: TrainState,
        batch: Batch,
        key_data: jax.Array,
        lr_scale: jax.Array | float = 1.0,
    ) -> tuple[TrainState, Arrays]:
        return _run_train_step(config, setup, model_spec, state, batch, key_data, lr_scale)

    out_shardings = (setup.state_factory.shardings, setup.layout.get_sharding())
    return setup.compiler.jit_with_kernels(
        step, setup.model_spec, donate_argnums=0, out_shardings=out_shardings
    )


def get_checked_tensor_names(model_spec: ModelSpec) -> list[str]:
    """Returns a description of each tensor that the step's `first_bad` metric can index."""
    return [
        *(f"the gradient of {path}" for path in model_spec.trainable_paths),
        *model_spec.buffer_paths,
        "the loss or the gradient's norm",
    ]


def _run_train_step(
    config: TrainStepConfig,
    setup: RunSetup,
    model_spec: ModelSpec,
    state: TrainState,
    batch: Batch,
    key_data: jax.Array,
    lr_scale: jax.Array | float,
) -> tuple[TrainState, Arrays]:
    """Returns the next state, and the step's metrics. `StepHealth` documents the last three."""
    key = jax.random.fold_in(jax.random.wrap_key_data(key_data), state.step)
    uses_loss_scale = model_spec.compute_dtype == jnp.float16
    loss_scale = state.loss_scale.scale if uses_loss_scale else 1.0
    scaled_grads, means, buffers = compute_gradients(
        setup, model_spec, state.weights, batch, key, loss_scale
    )
    rule_values = state_updates.apply_update_rules(model_spec, state.weights, scaled_grads, means)
    grads = {path: scaled_grads[path] / loss_scale for path in model_spec.trainable_paths}
    loss = sum(means[name] for name in filter(is_loss, means))
    grad_norm, is_tensor_finite = _check_tensors(model_spec, grads, buffers, loss)
    is_finite = is_tensor_finite.all()

    clipped_grads = _clip_gradients(grads, grad_norm, config.max_grad_norm)
    params, opt_state = _apply_optimizer(setup, state, clipped_grads, loss, lr_scale)
    has_nonfinite_update = jnp.zeros(len(params), bool)
    if setup.optimizer_config.can_produce_nonfinite:  # The check costs a pass over the weights.
        is_param_finite = jnp.stack([jnp.isfinite(param).all() for param in params.values()])
        has_nonfinite_update = is_finite & ~is_param_finite
    ema_params = _update_ema(state, params, config.ema_decay)
    new_state = _apply_if_finite(
        state, params | buffers | rule_values, opt_state, ema_params, is_finite
    )

    # A float16 overflow is routine while a lower loss scale can still prevent it.
    is_recoverable_overflow = uses_loss_scale & (loss_scale > 1) & jnp.isfinite(loss)
    bad_steps = jnp.where(is_finite, 0, state.bad_steps + jnp.where(is_recoverable_overflow, 0, 1))
    if uses_loss_scale:
        new_state = new_state._replace(loss_scale=state.loss_scale.update_scale(is_finite))

    metrics = _get_reported_means(means)
    metrics["loss"] = loss
    metrics["grad_norm"] = grad_norm
    if not setup.optimizer_config.is_prebuilt:
        metrics["lr"] = config.peak_lr * lr_scale
    if uses_loss_scale:
        metrics["loss_scale"] = jnp.asarray(loss_scale)
    if config.log_norms:
        updates = {path: new_state.weights[path] - state.weights[path] for path in params}
        trees = {"grad_norm": grads, "weight_norm": params, "update_norm": updates}
        metrics |= gradient_statistics.compute_norms_by_layer(model_spec, config.layer_count, trees)
    metrics["bad_steps"] = bad_steps
    metrics["first_bad"] = jnp.argmin(is_tensor_finite)
    metrics["bad_update"] = jnp.where(
        has_nonfinite_update.any(), jnp.argmax(has_nonfinite_update), -1
    )
    return new_state._replace(step=state.step + 1, bad_steps=bad_steps), metrics


def _check_tensors(
    model_spec: ModelSpec, grads: Arrays, buffers: Arrays, loss: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns the global gradient norm, and whether each of the checked tensors is finite.

    The order of the tensors is that of `get_checked_tensor_names`.
    """
    squared_norms = jnp.stack([jnp.sum(jnp.square(grad)) for grad in grads.values()])
    grad_norm = jnp.sqrt(squared_norms.sum())
    buffer_sums = [jnp.sum(buffers[path]) for path in model_spec.buffer_paths]
    sums = jnp.concatenate([squared_norms, jnp.stack([*buffer_sums, loss + grad_norm])])
    return grad_norm, jnp.isfinite(sums)


def _clip_gradients(grads: Arrays, grad_norm: jax.Array, max_norm: float) -> Arrays:
    """Scales `grads` down to a global norm of at most `max_norm`, unless that is 0.

    `optax.clip_by_global_norm` rounds differently, so it would change the bits of existing runs.
    """
    if not max_norm:
        return grads
    return jax.tree.map(lambda grad: grad * (max_norm / jnp.maximum(grad_norm, max_norm)), grads)


def _apply_optimizer(
    setup: RunSetup, state: TrainState, grads: Arrays, loss: ArrayLike, lr_scale: jax.Array | float
) -> tuple[Arrays, PyTree]:
    """Returns the updated trainable weights, and the new optimizer state."""
    params = {path: state.weights[path] for path in setup.model_spec.trainable_paths}
    updates, opt_state = setup.optimizer.update(grads, state.optimizer, params, value=loss)
    new_params = {
        path: (param + lr_scale * updates[path]).astype(param.dtype)
        for path, param in params.items()
    }
    return new_params, opt_state


def _update_ema(state: TrainState, params: Arrays, max_decay: float) -> Arrays:
    """Returns the new moving average, which is empty if the run keeps none."""
    # The decay starts low, so that the initial weights soon have a negligible share.
    decay = jnp.minimum(max_decay, (1 + state.step) / (10 + state.step))
    return {
        path: decay * average + (1 - decay) * params[path]
        for path, average in state.average.items()
    }


def _apply_if_finite(
    state: TrainState, weights: Arrays, opt_state: PyTree, ema_params: Arrays, is_finite: jax.Array
) -> TrainState:
    """Returns `state` with the new values if `is_finite`, but never with a non-finite element."""
    old_weights = {path: state.weights[path] for path in weights}
    weights, opt_state, ema_params = jax.tree.map(
        lambda new, old: jnp.where(is_finite & jnp.isfinite(new), new, old),
        (weights, opt_state, ema_params),
        (old_weights, state.optimizer, state.average),
    )
    return state._replace(weights=state.weights | weights, optimizer=opt_state, average=ema_params)


def _get_reported_means(means: Arrays) -> dict[str, PyTree]:
    """Returns the means that are logged. A vector is logged as its minimum and its maximum."""
    metrics = {}
    for name in filter(is_reported, means):
        mean = means[name]
        if mean.ndim:
            metrics[f"{name}/min"] = mean.min()
            metrics[f"{name}/max"] = mean.max()
        else:
            metrics[name] = mean
    return metrics
