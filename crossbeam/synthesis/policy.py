"""The pointer network that selects an operation's arguments, one at a time.

A slot is one argument position of one operation. A value's prior logit for a slot depends only on
the value and the task, so it is computed once. The pointer then adds a logit that depends on the
pool and on the arguments selected so far.

Array names end in their shape: N values, S slots, A arguments, M shortlisted values, K beam
entries, W embedding width, H hidden width.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from crossbeam.synthesis.language import Language
from crossbeam.synthesis.signatures import ValueFeatures, get_trait_sizes

MASKED_LOGIT = -1e9  # For a value of the wrong type, or one that is not in the pool.


def get_slot_ranges(language: Language) -> list[range]:
    """Returns the slot indices of each operation's arguments."""
    arities = [len(operation.takes) for operation in language.operations]
    boundaries = itertools.accumulate(arities, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(boundaries)))


class Policy(nnx.Module):
    """Scores argument lists for each operation. Its attribute names are checkpoint paths.

    Attributes:
        signature, task, trait_embedding, middle: The encoder of a value and its task.
        value: The head that outputs a value's embedding.
        interest: The head that outputs a value's prior logit for each slot.
        likely: Projects each slot's prior-weighted mean embedding into the pointer's state.
        chosen: Projects each selected argument's embedding into the pointer's state.
        slot_embedding, think, query: The pointer's MLP, from its state to a query.
    """

    def __init__(self, language: Language, width: int, rngs: nnx.Rngs) -> None:
        self.slot_types = tuple(
            language.types.index(argument_type)
            for operation in language.operations
            for argument_type in operation.takes
        )
        trait_sizes = get_trait_sizes(language)
        self.trait_offsets = tuple(itertools.accumulate(trait_sizes[:-1], initial=0))
        slot_count = len(self.slot_types)
        max_arity = max(len(operation.takes) for operation in language.operations)
        hidden = 2 * width

        def create_param(*shape: int, scale: float) -> nnx.Param[jax.Array]:
            return nnx.Param(scale * jax.random.normal(rngs.params(), shape))

        self.signature = nnx.Linear(len(language.types) * 2 * language.width, hidden, rngs=rngs)
        self.task = nnx.Linear(4 * language.width, hidden, use_bias=False, rngs=rngs)
        self.trait_embedding = create_param(sum(trait_sizes), hidden, scale=0.3)
        self.middle = nnx.Linear(hidden, hidden, rngs=rngs)
        self.value = nnx.Linear(hidden, width, rngs=rngs)
        self.interest = nnx.Linear(hidden, slot_count, rngs=rngs)
        self.slot_embedding = create_param(slot_count, hidden, scale=0.5)
        self.likely = create_param(max_arity, width, hidden, scale=0.5 * width**-0.5)
        self.chosen = create_param(max_arity, width, hidden, scale=0.5 * width**-0.5)
        self.think = nnx.Linear(hidden, hidden, rngs=rngs)
        self.query = nnx.Linear(hidden, width, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def embed_values(
        self, features: ValueFeatures, task_features: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each value's embedding (N x W) and its prior logit for each slot (N x S)."""
        type_Nx1 = features.traits[:, :1]
        type_count = self.trait_offsets[1]
        # A predicate's meaning depends on the value's type, so each type has separate weights.
        signatures = jnp.concatenate(
            [features.signatures & (type_Nx1 == index) for index in range(type_count)], 1
        )
        categories = features.traits + np.array(self.trait_offsets)
        traits = jax.nn.one_hot(categories, len(self.trait_embedding[...])).sum(1)
        x_NxH = jax.nn.relu(
            self.signature(signatures.astype(jnp.float32))
            + self.task(task_features)
            + traits @ self.trait_embedding[...]
        )
        x_NxH += jax.nn.relu(self.middle(x_NxH))
        fits_NxS = type_Nx1 == np.array(self.slot_types)
        prior_NxS = jnp.where(fits_NxS, self.interest(x_NxH).astype(jnp.float32), MASKED_LOGIT)
        return self.value(x_NxH).astype(jnp.float32), prior_NxS

    def compute_losses(
        self,
        values_NxW: jax.Array,
        prior_NxS: jax.Array,
        pool_size: jax.Array,
        slots_A: jax.Array,
        targets_A: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the negative log-likelihood of one step's arguments, and that under the prior.

        Args:
            values_NxW: The embeddings of the pool's values.
            prior_NxS: Their prior logits.
            pool_size: How many of the values existed at this step. 0 marks a padding step.
            slots_A: The operation's slots, padded with negative numbers.
            targets_A: The index of the correct value for each slot.
        """
        is_valid_A = (slots_A >= 0) & (pool_size > 0)
        indices_N = jnp.arange(len(values_NxW))
        prior_AxN = jnp.where(indices_N < pool_size, prior_NxS.T[slots_A], MASKED_LOGIT)
        mean_values_AxW = jax.nn.softmax(prior_AxN) @ values_NxW * is_valid_A[:, None]
        targets_AxH = jnp.einsum("aw,awh->ah", values_NxW[targets_A], self.chosen[...])
        # Teacher forcing: each slot's state includes the targets of the slots before it.
        states_AxH = self._summarize_pool(mean_values_AxW) + targets_AxH.cumsum(0) - targets_AxH
        logits_AxN = prior_AxN + self._compute_query(slots_A, states_AxH) @ values_NxW.T
        is_target_AxN = (indices_N == targets_A[:, None]) & is_valid_A[:, None]
        loss = -jnp.where(is_target_AxN, jax.nn.log_softmax(logits_AxN), 0).sum()
        prior_loss = -jnp.where(is_target_AxN, jax.nn.log_softmax(prior_AxN), 0).sum()
        return loss, prior_loss

    def run_beam_search(
        self, slots_A: jax.Array, values_AxMxW: jax.Array, prior_AxM: jax.Array, beam_size: int
    ) -> tuple[jax.Array, jax.Array]:
        """Scores one operation's argument lists, over each slot's shortlist of values.

        Returns:
            The K most likely choices of all arguments but the last (K x (A - 1) indices into the
            shortlists), and the log-likelihood of each with each last argument (K x M).
        """
        mean_values_AxW = jnp.einsum("am,amw->aw", jax.nn.softmax(prior_AxM), values_AxMxW)
        states_KxH = self._summarize_pool(mean_values_AxW)[None]
        scores_K = jnp.zeros(1)
        prefixes = jnp.zeros((1, 0), int)
        for position, (values_MxW, prior_M) in enumerate(zip(values_AxMxW, prior_AxM, strict=True)):
            logits_KxM = prior_M + self._compute_query(slots_A[position], states_KxH) @ values_MxW.T
            scores_KxM = jnp.where(
                prior_M > MASKED_LOGIT,
                scores_K[:, None] + jax.nn.log_softmax(logits_KxM),
                MASKED_LOGIT,
            )
            if position + 1 < len(slots_A):
                scores_K, best = jax.lax.top_k(scores_KxM.ravel(), min(beam_size, scores_KxM.size))
                rows, columns = jnp.divmod(best, len(values_MxW))
                states_KxH = states_KxH[rows] + values_MxW[columns] @ self.chosen[...][position]
                prefixes = jnp.concatenate([prefixes[rows], columns[:, None]], 1)
        return prefixes, scores_KxM

    def _summarize_pool(self, mean_values_AxW: jax.Array) -> jax.Array:
        """Returns the pointer's initial state, from each slot's prior-weighted mean embedding."""
        return jnp.einsum("aw,awh->h", mean_values_AxW, self.likely[...][: len(mean_values_AxW)])

    def _compute_query(self, slot: jax.Array, state: jax.Array) -> jax.Array:
        """Returns the vector whose dot product with a value's embedding is its pointer logit."""
        x = jax.nn.relu(state + self.slot_embedding[...][slot])
        return self.query(x + jax.nn.relu(self.think(x))) * self.query.out_features**-0.5
