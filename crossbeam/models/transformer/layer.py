"""One transformer layer, and the choice of each layer's parts.

Array names end in their shape: B batch, L length, W width, N tokens (B x L).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from crossbeam.config import Model
from crossbeam.errors import InputError
from crossbeam.models.layers import apply_dropout, flatten_tokens, make_norm
from crossbeam.models.options import ConfigurableModule, ShardedDimension
from crossbeam.models.transformer.attention import Attention
from crossbeam.models.transformer.context import Context
from crossbeam.models.transformer.experts import Experts
from crossbeam.models.transformer.mlp import MLP
from crossbeam.runtime.mesh_layout import constrain_sharding

type Norm = Callable[[jax.Array], jax.Array]
# A part is any module that is called as `part(x, context)`, so its type is the user's choice.
type PartConstructor = Callable[[Model, nnx.Rngs], Any]


class LayerKind(NamedTuple):
    """Everything that may differ between the layers of one model.

    Attributes:
        layer: The layer's class, which is constructed as `layer(config, rngs, kind)`.
        attention: The attention's class, which is constructed as `attention(config, rngs)`.
        mlp: The MLP's class, which is constructed in the same way.
        window: The size of the sliding attention window, or 0 for full attention.
        post_norm: Whether norms follow the residual additions, as in BERT.
    """

    layer: Callable[[Model, nnx.Rngs, "LayerKind"], nnx.Module]
    attention: PartConstructor
    mlp: PartConstructor
    window: int
    post_norm: bool

    @property
    def is_built_in(self) -> bool:
        """Whether the layer runs none of the user's code."""
        return self.layer is Layer and self.attention is Attention and self.mlp in (MLP, Experts)

    def build_layer(self, config: Model, rngs: nnx.Rngs) -> nnx.Module:
        """Returns a new layer of this kind."""
        return self.layer(config, rngs, self)


class _Branch(NamedTuple):
    """The modules of one residual branch, and its dropout key."""

    norm: Norm
    part: Callable[[jax.Array, Context], jax.Array]
    output_norm: Norm | None
    dropout_key: jax.Array | None


class Layer(ConfigurableModule):
    """The built-in transformer layer. Set `model.layer` to a subclass to vary it.

    It computes `x += attention(attention_norm(x))` and then `x += mlp(mlp_norm(x))`, with
    `model.dropout` on each branch. In BERT, each norm is applied to the sum instead.

    >>> class Parallel(Layer):
    ...     def __call__(self, x, context):
    ...         normalized = self.attention_norm(x)
    ...         return x + self.attention(normalized, context) + self.mlp(normalized, context)

    Args:
        config: `config.model`, which is kept as `self.config`.
        rngs: The constructor's random streams.
        kind: Has the constructors of this layer's parts, `kind.attention` and `kind.mlp`.

    Attributes:
        attention_norm: The norm of the attention branch.
        attention: The attention part.
        mlp_norm: The norm of the MLP branch.
        mlp: The MLP part.
        after_attention: With `model.sandwich_norm`, the norm of the attention's output.
        after_mlp: With `model.sandwich_norm`, the norm of the MLP's output.
    """

    def __init__(self, config: Model, rngs: nnx.Rngs, kind: LayerKind) -> None:
        self.config = config
        self.post_norm = kind.post_norm
        self.sharded_dimensions = (
            ShardedDimension("embed", config.width, "features (model.width)"),
        )
        self.attention_norm = make_norm(config, rngs)
        self.attention = kind.attention(config, rngs)
        self.mlp_norm = make_norm(config, rngs)
        self.mlp = kind.mlp(config, rngs)
        self.after_attention = make_norm(config, rngs) if config.sandwich_norm else None
        self.after_mlp = make_norm(config, rngs) if config.sandwich_norm else None

    def __call__(self, x_BxLxW: jax.Array, context: Context) -> jax.Array:
        """Returns the residual stream after this layer, B x L x W."""
        keys = (None, None) if context.key is None else tuple(jax.random.split(context.key))
        attention = _Branch(self.attention_norm, self.attention, self.after_attention, keys[0])
        mlp = _Branch(self.mlp_norm, self.mlp, self.after_mlp, keys[1])
        x_BxLxW = self._add_residual(x_BxLxW, attention, context)
        x_BxLxW = self._add_residual(x_BxLxW, mlp, context)
        return x_BxLxW

    def _add_residual(self, x_BxLxW: jax.Array, branch: _Branch, context: Context) -> jax.Array:
        """Returns `x + part(norm(x))`, or with `post_norm`, `norm(x + part(x))`."""
        # The norms and the sum use the layout of `Linear`'s matmuls. Otherwise XLA compiles more
        # copies on a CPU, and rounds differently in bfloat16.
        x_NxW = flatten_tokens(x_BxLxW)
        input_NxW = x_NxW if self.post_norm else branch.norm(x_NxW)
        update_NxW = flatten_tokens(branch.part(input_NxW.reshape(x_BxLxW.shape), context))
        if branch.output_norm is not None:
            update_NxW = branch.output_norm(update_NxW)
        y_NxW = x_NxW + apply_dropout(update_NxW, self.config.dropout, branch.dropout_key)
        if self.post_norm:
            y_NxW = branch.norm(y_NxW)
        y_BxLxW = y_NxW.astype(x_BxLxW.dtype).reshape(x_BxLxW.shape)
        return constrain_sharding(y_BxLxW, "batch", "length", "embed")


def get_layer_kinds(config: Model, post_norm: bool = False) -> list[LayerKind]:
    """Returns the kind of each layer.

    Raises:
        InputError: If a part's setting holds no class, or a pattern is longer than the model.
    """
    mlps = _expand_part_pattern("model.mlp", config.mlp, MLP, config.layers)
    layers = _expand_part_pattern("model.layer", config.layer, Layer, config.layers)
    attentions = _expand_part_pattern("model.attention", config.attention, Attention, config.layers)
    windows = _expand_pattern("model.window", config.window, 0, config.layers)
    kinds = []
    for index, mlp in enumerate(mlps):
        if config.experts and index >= config.dense_layers and mlp is MLP:
            mlp = Experts
        kinds.append(LayerKind(layers[index], attentions[index], mlp, windows[index], post_norm))
    return kinds


def _expand_pattern(setting: str, value: object, default: object, layer_count: int) -> list[Any]:
    """Returns an entry for each layer, from one entry or a repeating pattern. None is `default`."""
    pattern = list(value) if isinstance(value, tuple | list) else [value]
    entries = [default if entry is None else entry for entry in pattern] or [default]
    if len(entries) > layer_count:
        raise InputError(
            f"{setting} has a pattern of {len(entries)}, for {layer_count} layer(s); "
            "shorten the pattern, or raise model.layers"
        )
    return [entries[index % len(entries)] for index in range(layer_count)]


def _expand_part_pattern(
    setting: str, value: object, builtin_class: type[nnx.Module], layer_count: int
) -> list[Callable[..., nnx.Module]]:
    """Returns the constructor of one part for each layer."""
    constructors: list[Callable[..., nnx.Module]] = []
    for entry in _expand_pattern(setting, value, builtin_class, layer_count):
        if isinstance(entry, nnx.Module) or not callable(entry):
            raise InputError(
                f"{setting} takes a class like crossbeam.{builtin_class.__name__}, or a tuple of "
                f"such classes; got an instance of {type(entry).__name__}"
            )
        constructors.append(entry)
    return constructors
