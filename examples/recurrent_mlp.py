"""A recurrent part: a moving average of the earlier tokens, which restarts with each document."""

import jax
import jax.numpy as jnp
from flax import nnx

import crossbeam


class RecurrentMLP(crossbeam.MLP):
    def __init__(self, config: crossbeam.config.Model, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.decay_logits = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x_BxLxW: jax.Array, context: crossbeam.Context) -> jax.Array:
        decay_W = jax.nn.sigmoid(self.decay_logits[...])
        ids_BxL = context.segment_ids
        is_start_BxL = jnp.diff(ids_BxL, axis=1, prepend=ids_BxL[:, :1]) != 0

        def update_state(
            state_BxW: jax.Array, token: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            x_BxW, is_start_B = token
            state_BxW = jnp.where(is_start_B[:, None], 0, state_BxW)
            state_BxW = decay_W * state_BxW + (1 - decay_W) * x_BxW
            return state_BxW, state_BxW

        state_BxW = context.recall("average", jnp.zeros(x_BxLxW[:, 0].shape))
        tokens = (x_BxLxW.swapaxes(0, 1), is_start_BxL.T)
        state_BxW, states_LxBxW = jax.lax.scan(update_state, state_BxW, tokens)
        context.keep("average", state_BxW)
        return super().__call__(states_LxBxW.swapaxes(0, 1), context)


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("lm_tiny")
    config.model.mlp = RecurrentMLP
    config.data.document_mask = True
    return config
