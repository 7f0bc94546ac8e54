import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from crossbeam.synthesis.policy import Policy, get_slot_ranges
from crossbeam.synthesis.string_language import StringLanguage


def test_beam_search_and_loss_assign_the_same_likelihood():
    language = StringLanguage()
    policy = Policy(language, 8, nnx.Rngs(0))
    policy.query.kernel[...] = jax.random.normal(jax.random.key(0), policy.query.kernel.shape)
    slots = np.array(get_slot_ranges(language)[7])  # Mid, which has three arguments.
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(4, 8))
    priors = rng.normal(size=(4, len(policy.slot_types)))

    prefixes, scores = policy.run_beam_search(
        slots, np.stack([embeddings] * 3), priors.T[slots], 16
    )
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-5)
    arguments = embeddings, priors, 4, [*slots, -1], [*prefixes[5], 2, -1]
    loss, _ = policy.compute_losses(*map(jnp.array, arguments))
    assert float(loss) == pytest.approx(-float(scores[5, 2]), abs=1e-4)
