"""The search that the policy guides: a beam search in training, and sampling at inference.

Searches advance in rounds, several tasks at once. In a round, each operation receives argument
lists that it has not yet been tried with. They are drawn from a shortlist of values for each slot,
so a round's cost and array shapes do not depend on the size of the pool.

A slot is one argument position of one operation. The pool holds the expressions found so far.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from crossbeam.synthesis.language import Language, Operation, Value
from crossbeam.synthesis.policy import MASKED_LOGIT, Policy, get_slot_ranges
from crossbeam.synthesis.pool import Pool
from crossbeam.synthesis.signatures import FeatureExtractor, ValueFeatures

PROPOSALS_PER_OPERATION = 10  # In one round.
EMBEDDING_BATCH_SIZE = 192
SHORTLIST_SIZE = 128
TEMPERATURE = 0.5

# For each arity, the slot indices of each operation of that arity.
type SlotGroups = tuple[tuple[tuple[int, ...], ...], ...]


@functools.partial(jax.jit, static_argnums=0)
def _embed_values(
    graph: nnx.GraphDef[Policy], state: nnx.State, features: ValueFeatures, task_features: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs `Policy.embed_values` for a batch of tasks."""
    return jax.vmap(nnx.merge(graph, state).embed_values)(features, task_features)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_beam_searches(
    graph: nnx.GraphDef[Policy],
    slot_groups: SlotGroups,
    beam_size: int,
    state: nnx.State,
    embeddings: jax.Array,
    priors: jax.Array,
) -> list[tuple[jax.Array, jax.Array]]:
    """Returns the beams of each arity, with leading axes for the task and the operation."""
    search = functools.partial(nnx.merge(graph, state).run_beam_search, beam_size=beam_size)
    batched_search = jax.vmap(jax.vmap(search), (None, 0, 0))
    return [
        batched_search(jnp.asarray(slots), embeddings[:, slots], priors[:, slots])
        for slots in map(np.array, slot_groups)
    ]


def pad_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Returns `rows`, truncated or padded with zeros to `row_count` rows."""
    # Untouched pages of `np.zeros` take no memory, unlike those of `np.pad`.
    padded = np.zeros((row_count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows[:row_count]
    return padded


class SearchState:
    """One task's pool, the policy's outputs for its values, and the argument lists already tried.

    Its arrays have `capacity` rows, indexed as `pool.values` is.
    """

    def __init__(self, pool: Pool, policy: Policy, capacity: int) -> None:
        self.pool = pool
        self._extract_features = FeatureExtractor(pool.language, pool.task)
        self.task_features = self._extract_features.compute_task_features()
        empty_features = self._extract_features([])
        self.features = ValueFeatures(*(pad_rows(array, capacity) for array in empty_features))
        self.embeddings = np.zeros((capacity, policy.value.out_features), np.float32)
        self.priors = np.zeros((capacity, len(policy.slot_types)), np.float32)
        # These rows pad the shortlists until the pool is large enough to fill them.
        self.priors[:SHORTLIST_SIZE] = MASKED_LOGIT
        # The indices that are on a shortlist, or that have changed since it was computed.
        self._contenders: np.ndarray = np.zeros(0, int)
        self._tried: list[set[tuple[int, ...]]] = [set() for _ in pool.language.operations]

    def update_features(self, max_count: int | None = None) -> tuple[list[int], ValueFeatures]:
        """Computes the features of up to `max_count` changed values, and returns their indices."""
        indices = self.pool.changed_indices[:max_count]
        del self.pool.changed_indices[:max_count]
        features = self._extract_features([self.pool.values[index] for index in indices])
        self.features.signatures[indices] = features.signatures
        self.features.traits[indices] = features.traits
        self._contenders = np.append(self._contenders, np.array(indices, int))
        return indices, features

    def update_shortlists(self, size: int) -> np.ndarray:
        """Returns, for each slot, the indices of the `size` values with the highest priors."""
        indices = np.union1d(self._contenders, np.arange(size))
        best = np.argpartition(self.priors[indices].T.copy(), -size)[:, -size:]
        self._contenders = indices[best]
        return self._contenders

    def iter_untried_arguments(
        self, operation_index: int, shortlists: np.ndarray, prefixes: np.ndarray, scores: np.ndarray
    ) -> Iterator[tuple[int, ...]]:
        """Yields the pool indices of an operation's best untried argument lists.

        `prefixes` and `scores` are the results of `Policy.run_beam_search` on `shortlists`.
        """
        tried = self._tried[operation_index]
        final_tried_count = len(tried) + PROPOSALS_PER_OPERATION
        flat_scores = scores.ravel()
        count = min(final_tried_count, len(flat_scores))
        best = np.argpartition(flat_scores, -count)[-count:]
        best = best[np.argsort(-flat_scores[best])]
        best = best[flat_scores[best] > MASKED_LOGIT / 2]
        rows, last_choices = np.divmod(best, scores.shape[1])
        columns = [
            shortlist[choices].tolist()
            for shortlist, choices in zip(
                shortlists, [*prefixes[rows].T, last_choices], strict=True
            )
        ]
        for arguments in zip(*columns, strict=True):
            if arguments not in tried:
                tried.add(arguments)
                yield arguments
                if len(tried) == final_tried_count:
                    return


class CandidateProposer:
    """Runs the policy on several searches at once, to propose each round's candidates."""

    def __init__(self, language: Language, policy: Policy, searches: Sequence[SearchState]) -> None:
        self._operations = language.operations
        self._searches = searches
        self._graph, self._state = nnx.split(policy)
        self._slot_ranges = get_slot_ranges(language)
        self._slot_groups = tuple(
            tuple(tuple(slots) for slots in self._slot_ranges if len(slots) == arity)
            for arity in sorted(set(map(len, self._slot_ranges)))
        )

    def iter_round(
        self, active: Sequence[int], shortlist_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[tuple[Pool, Operation, list[Value]]]:
        """Yields one round's candidates, each with the pool to execute it in.

        Args:
            active: The indices of the searches that are still running.
            shortlist_size: The number of values considered for each slot, and the beam size.
            rng: If set, Gumbel noise turns the best argument lists into a sample without
                replacement.
        """
        self._embed_changed_values(active)
        shortlists = [search.update_shortlists(shortlist_size) for search in self._searches]
        beams = self._compute_beams(shortlists, shortlist_size)
        for task_index in active:
            search = self._searches[task_index]
            for operation_index, slots in enumerate(self._slot_ranges):
                prefixes, scores = (array[task_index] for array in beams[slots.start])
                if rng:
                    noise = np.log(rng.standard_exponential(scores.shape, np.float32) + 1e-30)
                    scores = scores - TEMPERATURE * noise
                slot_shortlists = shortlists[task_index][slots.start : slots.stop]
                for indices in search.iter_untried_arguments(
                    operation_index, slot_shortlists, prefixes, scores
                ):
                    arguments = [search.pool.values[index] for index in indices]
                    yield search.pool, self._operations[operation_index], arguments

    def _embed_changed_values(self, active: Sequence[int]) -> None:
        task_features = np.stack([search.task_features for search in self._searches])
        while any(self._searches[index].pool.changed_indices for index in active):
            # An inactive search contributes only padding, so that the batch's shape is constant.
            updates = [
                search.update_features(EMBEDDING_BATCH_SIZE if index in active else 0)
                for index, search in enumerate(self._searches)
            ]
            batch = _stack_features([features for _, features in updates])
            outputs = _embed_values(self._graph, self._state, batch, task_features)
            for search, (indices, _), embeddings, priors in zip(
                self._searches, updates, *map(np.asarray, outputs), strict=True
            ):
                search.embeddings[indices] = embeddings[: len(indices)]
                search.priors[indices] = priors[: len(indices)]

    def _compute_beams(
        self, shortlists: Sequence[np.ndarray], beam_size: int
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Returns each operation's prefixes and scores for all tasks, keyed by its first slot."""
        pairs = list(zip(self._searches, shortlists, strict=True))
        embeddings = np.stack([search.embeddings[indices] for search, indices in pairs])
        priors = np.stack(
            [np.take_along_axis(search.priors.T, indices, 1) for search, indices in pairs]
        )
        beams = _run_beam_searches(
            self._graph, self._slot_groups, beam_size, self._state, embeddings, priors
        )
        return {
            slots[0]: (prefixes[:, index], scores[:, index])
            for group, (prefixes, scores) in zip(
                self._slot_groups, jax.device_get(beams), strict=True
            )
            for index, slots in enumerate(group)
        }


def _stack_features(features_by_task: Sequence[ValueFeatures]) -> ValueFeatures:
    def stack_padded(*arrays: np.ndarray) -> np.ndarray:
        return np.stack([pad_rows(array, EMBEDDING_BATCH_SIZE) for array in arrays])

    return jax.tree.map(stack_padded, *features_by_task)


def search_with_policy(pool: Pool, budget: int, policy: Policy, rng: np.random.Generator) -> None:
    """Executes sampled candidates until `pool` has a solution, or `budget` candidates have run."""
    search = SearchState(pool, policy, capacity=len(pool.values) + budget + SHORTLIST_SIZE)
    proposer = CandidateProposer(pool.language, policy, [search])
    while True:
        previous_count = pool.candidate_count
        for _, operation, arguments in proposer.iter_round([0], SHORTLIST_SIZE, rng):
            if pool.solution or pool.candidate_count == budget:
                return
            pool.execute(operation, arguments)
        if pool.candidate_count == previous_count:  # Every argument list has been tried.
            return
