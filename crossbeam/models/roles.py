"""The roles of a model's variables, as NNX variable types.

The optimizer, LoRA, fp8 and mixed precision select variables by these types, and by
`nnx.LoRAParam`. A type is not stored: a checkpoint identifies a variable only by its path.
"""

import jax
from flax import nnx


class EmbeddingParam(nnx.Param[jax.Array]):
    """A table whose rows are independent vectors. Under Muon it takes Adam."""


class RouterParam(EmbeddingParam):
    """A router's table of expert vectors, which stays in float32 under any precision."""


class LoraEmbeddingParam(EmbeddingParam, nnx.LoRAParam[jax.Array]):
    """An update to some rows of a frozen table, which is trained with LoRA's weights."""


class RuleUpdatedVariable(nnx.Variable[jax.Array]):
    """State that becomes `rule(value, signal)` after each step, instead of being optimized.

    It is configured by its metadata:

    - `rule` is the update function.
    - `signal_name` is optional. The signal is the batch mean of what the variable's layer sows
      under that name. Without it, the signal is the variable's own gradient, through which a
      custom backward pass can report a measurement.
    """


class Fp8Range(RuleUpdatedVariable):
    """The recent largest magnitudes of a linear layer's input and gradient, which scale fp8."""


class RouterBias(RuleUpdatedVariable):
    """An offset to each expert's routing score, which balances the experts' load."""
