"""A custom optimizer: Signum, whose update is the sign of the momentum."""

import jax
import jax.numpy as jnp
import optax

import crossbeam


def create_signum(learning_rate: float, decay: float = 0.9) -> optax.GradientTransformation:
    def init(params: optax.Params) -> optax.OptState:
        return jax.tree.map(jnp.zeros_like, params)

    def update(
        grads: optax.Updates, momentum: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        momentum = jax.tree.map(lambda m, g: decay * m + (1 - decay) * g, momentum, grads)
        return jax.tree.map(lambda m: -learning_rate * jnp.sign(m), momentum), momentum

    return optax.GradientTransformation(init, update)


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("lm_tiny")
    config.optimizer.custom = create_signum
    config.optimizer.lr = 3e-3
    return config
