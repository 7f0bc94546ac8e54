"""A mixture-of-experts MLP with a balance loss. For clarity, every expert sees every token."""

import jax
import jax.numpy as jnp
from flax import nnx

import crossbeam

EXPERTS = 4


class SwitchMLP(nnx.Module):
    def __init__(self, config: crossbeam.config.Model, rngs: nnx.Rngs) -> None:
        width = config.width
        hidden = config.hidden_width
        self.router = crossbeam.Linear(config, width, EXPERTS, ("embed", None), rngs)
        self.up = crossbeam.Linear(config, width, hidden, ("embed", "mlp"), rngs, EXPERTS)
        self.down = crossbeam.Linear(config, hidden, width, ("mlp", "embed"), rngs, EXPERTS)

    def __call__(self, x_BxLxW: jax.Array, context: crossbeam.Context) -> jax.Array:
        probs_BxLxE = jax.nn.softmax(self.router(x_BxLxW).astype(jnp.float32))
        selected_BxLxE = jax.nn.one_hot(probs_BxLxE.argmax(-1), EXPERTS)

        # Averaged within each row, without padding, so that no split of the batch changes it.
        load_BxE = context.average_tokens(selected_BxLxE)
        importance_BxE = context.average_tokens(probs_BxLxE)
        crossbeam.sow("loss/balance", 0.01 * EXPERTS * (load_BxE * importance_BxE).sum(-1))
        crossbeam.sow("busiest_expert", load_BxE.max(-1))

        outputs = self.down(jax.nn.gelu(self.up(jnp.stack([x_BxLxW] * EXPERTS))))
        return jnp.einsum("eblw,ble->blw", outputs, selected_BxLxE * probs_BxLxE)


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("lm_tiny")
    config.model.mlp = (crossbeam.MLP, SwitchMLP)  # The pattern repeats over the layers.
    return config
