"""Logs each layer's activation statistics, as train/rms/layer_0 and so on."""

import jax
import jax.numpy as jnp

import crossbeam


class InstrumentedLayer(crossbeam.Layer):
    def __call__(self, x_BxLxW: jax.Array, context: crossbeam.Context) -> jax.Array:
        y_BxLxW = super().__call__(x_BxLxW, context)
        crossbeam.sow("rms", jnp.sqrt(jnp.square(y_BxLxW.astype(jnp.float32)).mean(-1)))
        crossbeam.sow("largest", abs(y_BxLxW).max(-1))
        return y_BxLxW


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("lm_tiny")
    config.model.layer = InstrumentedLayer
    return config
