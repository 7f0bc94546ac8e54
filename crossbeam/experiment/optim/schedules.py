"""Learning-rate schedules: a linear warm-up, a decay, and scaling by the batch size."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from crossbeam.config.component import ComponentConfig, from_setting

BATCH_SCALING_EXPONENTS = {"none": 0, "sqrt": 0.5, "linear": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleConfig(ComponentConfig):
    """The settings of the learning-rate schedule."""

    name: str = from_setting("optimizer.schedule")
    warmup: float = from_setting("optimizer.warmup")
    final_scale: float = from_setting("optimizer.final_scale")
    power: float = from_setting("optimizer.power")
    cooldown: float = from_setting("optimizer.cooldown")
    milestones: tuple[int, ...] = from_setting("optimizer.milestones")
    milestone_scale: float = from_setting("optimizer.milestone_scale")
    batch_scaling: str = from_setting("optimizer.batch_scaling")
    base_batch_size: int = from_setting("optimizer.base_batch_size")
    batch_size: int = from_setting("batch_size")
    custom_optimizer: object = from_setting("optimizer.custom")


def create_schedule(config: ScheduleConfig, steps: int) -> optax.Schedule:
    """Returns the factor on the peak learning rate, as a function of the completed step count.

    Args:
        config: The schedule's settings. With a prebuilt `optimizer.custom`, which has its own
            schedule, the factor is always 1.
        steps: The length of the run.
    """
    if isinstance(config.custom_optimizer, optax.GradientTransformation):
        return optax.constant_schedule(1.0)
    warmup_steps = round(config.warmup * steps if config.warmup < 1 else config.warmup)
    decay = _create_decay(config, steps, warmup_steps)
    batch_ratio = config.batch_size / config.base_batch_size
    batch_scale = batch_ratio ** BATCH_SCALING_EXPONENTS[config.batch_scaling]

    def compute_scale(step: jax.Array | int) -> jax.Array:
        is_warming_up = step < warmup_steps
        # The first step has a learning rate above 0, so that its batch is not wasted.
        warmup_scale = (step + 1) / max(1, warmup_steps)
        return batch_scale * jnp.where(is_warming_up, warmup_scale, decay(step - warmup_steps))

    return compute_scale


def _create_decay(config: ScheduleConfig, steps: int, warmup_steps: int) -> optax.Schedule:
    """Returns the schedule after the warm-up, as a function of the steps since its end."""
    decay_steps = max(1, steps - warmup_steps)
    match config.name:
        case "constant":
            return optax.constant_schedule(1.0)
        case "cosine":
            return optax.cosine_decay_schedule(1.0, decay_steps, config.final_scale)
        case "linear":
            return optax.linear_schedule(1.0, config.final_scale, decay_steps)
        case "polynomial":
            return optax.polynomial_schedule(1.0, config.final_scale, config.power, decay_steps)
        case "step":
            scales = {step - warmup_steps: config.milestone_scale for step in config.milestones}
            return optax.piecewise_constant_schedule(1.0, scales)
        case "trapezoid":
            cooldown_steps = min(decay_steps, max(1, round(config.cooldown * steps)))
            cooldown_start = decay_steps - cooldown_steps
            return optax.linear_schedule(1.0, config.final_scale, cooldown_steps, cooldown_start)
    raise ValueError(f"optimizer.schedule={config.name!r} is not a known schedule")
