"""An attention variant: ALiBi, with a learned linear distance penalty for each head."""

import jax
import jax.numpy as jnp
from flax import nnx

import crossbeam


class Alibi(crossbeam.Attention):
    def __init__(self, config: crossbeam.config.Model, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.log_slopes = nnx.Param(jnp.linspace(-0.5, -5, config.heads), axes=("heads",))

    def weights(self, scores: jax.Array, context: crossbeam.Context) -> jax.Array:
        slopes = jnp.exp(self.log_slopes[...])[:, None, None]
        distances = abs(context.distances(scores.shape[-1]))
        return super().weights(scores - slopes * distances, context)


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("lm_tiny")
    config.model.attention = Alibi
    config.model.positions = "none"
    return config
