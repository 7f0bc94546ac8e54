"""An MLP that mixes tokens by any function, for the checks of custom parts."""

import functools

import jax
from flax import nnx

import crossbeam


class Mixer(crossbeam.MLP):
    """Adds `mix(x, context)` to its input, through a gate that starts at zero."""

    def __init__(self, config, rngs, mix):
        super().__init__(config, rngs)
        self.gate_scale = nnx.Param(0.0)
        self.mix = mix

    def __call__(self, x, context):
        return super().__call__(x + self.gate_scale.get_value() * self.mix(x, context), context)


def create_mixer(mix):
    """Returns a constructor for `model.mlp` whose module mixes tokens with `mix(x, context)`."""
    return functools.partial(Mixer, mix=mix)


def call_missing_kernel(x, context):
    """A mixing function that traces, but fails to compile."""
    return jax.ffi.ffi_call("missing_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
