"""What one layer stores between generated tokens: its keys and values, and any part's own state."""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class LayerCache:
    """One layer's cache, which parts use through `Context`. The prefill creates its arrays.

    Attributes:
        capacity: The number of positions of each history.
        histories: Arrays with an entry for each position, such as the keys, by name.
        states: Recurrent states, by name.
        is_prefilling: Whether the prompts are being processed at once. States then keep their
            initial values, since they would otherwise include the prompts' padding.
    """

    capacity: int = dataclasses.field(metadata={"static": True})
    histories: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    states: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    is_prefilling: bool = dataclasses.field(default=False, metadata={"static": True})

    def extend_history(
        self, name: str, x: jax.Array, positions_BxL: jax.Array, axis: int
    ) -> jax.Array:
        """Writes `x`, whose positions lie along `axis`, and returns the values at all positions.

        The first call for a `name` allocates its history, and returns `x` without the padding.
        """
        if name not in self.histories:
            padding = [(0, 0)] * x.ndim
            padding[axis] = (0, self.capacity - x.shape[axis])
            self.histories[name] = jnp.pad(x, padding)
            return x

        def write_row(history: jax.Array, values: jax.Array, position: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(history, values, position, axis - 1)

        self.histories[name] = jax.vmap(write_row)(self.histories[name], x, positions_BxL[:, 0])
        return self.histories[name]

    def get_state(self, name: str, initial: jax.Array) -> jax.Array:
        """Returns the recurrent state `name`, after storing `initial` if there is none."""
        return self.states.setdefault(name, initial)

    def set_state(self, name: str, state: jax.Array) -> None:
        """Stores the recurrent state `name`, except during the prefill."""
        if not self.is_prefilling:
            self.states[name] = state
