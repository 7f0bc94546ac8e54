"""LoRA's trainable updates to single rows of a language model's embedding table."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from crossbeam.config import Model
from crossbeam.models.language_model import LanguageModel


def test_update_to_a_bfloat16_table_is_added_in_float32():
    model = nnx.eval_shape(lambda: LanguageModel(Model(layers=1, width=8), 4, 8, nnx.Rngs(0)))
    model.tokens.embedding.set_value(jnp.ones((4, 8), "bfloat16"))
    model.add_row_updates([[3]])
    model.tokens.lora_rows[0].embedding[...] += 2**-12
    assert model.head_VxW[3, 0] == 1 + 2**-12


def test_update_gradients_equal_those_of_the_table_rows():
    config = Model(layers=1, width=8, heads=2, z_loss=0.1, logit_softcap=0.2)
    updated_ids = [3, 41]
    tokens = np.array([[1, 40, 3, 41, 42, 3, 7, 9]])
    targets = np.array([[40, 3, 41, -1, 3, 7, -1, -1]])

    def compute_gradients(model):
        def compute_loss(model):
            return sum(term.sum() for term in model.compute_losses(tokens, targets).values())

        return jax.jit(nnx.grad(compute_loss))(model)

    model = jax.jit(lambda: LanguageModel(config, 48, 8, nnx.Rngs(0)))()
    table_gradients = compute_gradients(model)["tokens"]["embedding"][...]
    model.add_row_updates([updated_ids])
    update_gradients = compute_gradients(model)["tokens"]["lora_rows"][0]["embedding"][...]
    np.testing.assert_allclose(
        update_gradients, np.asarray(table_gradients)[updated_ids], atol=1e-4
    )
