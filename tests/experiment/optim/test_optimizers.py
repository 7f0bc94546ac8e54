"""The built-in optimizers, against Optax's on a model whose layers aren't stacked."""

import jax
import numpy as np
import optax
import pytest

from crossbeam.experiment.optim.optimizers import OptimizerConfig, create_optimizer

AXES = {"kernel": ("layers", None, None), "bias": ("layers", None), "embedding": (None, None)}
SHAPES = {"kernel": (2, 4, 6), "bias": (2, 6), "embedding": (5, 4)}


def unstack_layers(tree):
    """Returns `tree` with a separate array for each layer."""
    layers = {
        f"{name}{index}": tree[name][index] for name in ("kernel", "bias") for index in range(2)
    }
    return layers | {"embedding": tree["embedding"]}


def mask_matrices(params):
    return {name: param.ndim > 1 for name, param in params.items()}


def mask_embedding(params):
    return {name: name == "embedding" for name in params}


REFERENCE_OPTIMIZERS = {
    "adamw": optax.adamw(0.1, b2=0.99, weight_decay=0.3, mask=mask_matrices),
    "lamb": optax.partition(
        {
            True: optax.lamb(0.1, b2=0.99, eps=1e-8, weight_decay=0.3),
            False: optax.adam(0.1, b2=0.99),
        },
        mask_matrices,
    ),
    "sgd": optax.chain(
        optax.add_decayed_weights(0.3, mask_matrices), optax.sgd(0.1, 0.9, nesterov=True)
    ),
    "muon": optax.partition(
        {
            "muon": optax.contrib.muon(0.1, beta=0.9, weight_decay=0.3),
            "adam": optax.nadamw(3e-3, b2=0.99, weight_decay=0.3, mask=mask_embedding),
        },
        lambda params: {name: "muon" if "kernel" in name else "adam" for name in params},
    ),
}


def create_random_tree(rng):
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def apply_gradients(optimizer, params, gradients):
    """Returns `params` after one update for each of `gradients`."""
    update = jax.jit(optimizer.update)
    opt_state = optimizer.init(params)
    for gradient in gradients:
        updates, opt_state = update(gradient, opt_state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", REFERENCE_OPTIMIZERS)
def test_stacked_layers_match_optax_on_separate_layers(name):
    rng = np.random.default_rng(0)
    params = create_random_tree(rng)
    gradients = [create_random_tree(rng) for _ in range(3)]
    optimizer = create_optimizer(OptimizerConfig(name=name, lr=0.1, weight_decay=0.3), AXES)
    actual = unstack_layers(apply_gradients(optimizer, params, gradients))
    expected = apply_gradients(
        REFERENCE_OPTIMIZERS[name], unstack_layers(params), map(unstack_layers, gradients)
    )
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], atol=1e-5, err_msg=path)


def test_no_decay_exempts_weights_by_name():
    config = OptimizerConfig(name="sgd", weight_decay=1.0, no_decay="embed")
    optimizer = create_optimizer(config, AXES)
    params = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    zero_gradient = jax.tree.map(np.zeros_like, params)
    updates, _ = optimizer.update(zero_gradient, optimizer.init(params), params)
    assert [name for name, update in updates.items() if update.any()] == ["kernel"]
