"""At one seed, an ablation changes only the initial weights and dropout masks that it names."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats
from support.model_setups import create_layout, create_setup, initialize_weights
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam import workloads
from crossbeam.config import Model
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.models.bert import Bert
from crossbeam.models.resnet import ResNet
from crossbeam.models.unet3d import UNet3D
from crossbeam.models.vit import ViT
from crossbeam.workloads.lm import LanguageModelWorkload


def initialize_model(config, device_count=1):
    return initialize_weights(create_setup(config, device_count))


def create_lm_config(**changes):
    return make_tiny_config("unread.txt", **{"model__init": "gpt2"} | changes)


def create_custom_config(build_model, seed=0):
    class CustomWorkload(crossbeam.Workload):
        def model(self, rngs):
            return build_model(rngs)

    return crossbeam.Config(CustomWorkload, steps=1, seed=seed)


def assert_paired(actual, expected):
    for name, weight in expected.items():
        np.testing.assert_array_equal(actual[name], weight, err_msg=name)


@pytest.fixture(scope="module")
def baseline_weights():
    return initialize_model(create_lm_config())


class EmptyAttention(crossbeam.Attention):
    pass


class EmptyMlp(crossbeam.MLP):
    pass


class EmptyLayer(crossbeam.Layer):
    pass


class EmptyWorkload(LanguageModelWorkload):
    pass


class ExtendedAttention(crossbeam.Attention):
    def __init__(self, config, rngs):
        self.before = crossbeam.Linear(config, 4, 4, (None, None), rngs)
        self.sampled = nnx.Param(jax.random.normal(rngs.params(), (4,)))
        super().__init__(config, rngs)
        self.after = nnx.Linear(4, 4, rngs=rngs)
        self.a_copy = nnx.Param(self.query.kernel[...])
        self.a_multiple = nnx.Param(2 * self.value.kernel[...])


class ExtendedWorkload(LanguageModelWorkload):
    def model(self, rngs):
        probe = nnx.Linear(4, 4, rngs=rngs)
        model = super().model(rngs)
        model.a_probe = probe
        return model


ABLATIONS = {
    "empty subclasses": {
        "model__attention": EmptyAttention,
        "model__mlp": EmptyMlp,
        "model__layer": EmptyLayer,
        "workload": EmptyWorkload,
    },
    "added parameters": {"model__attention": ExtendedAttention, "workload": ExtendedWorkload},
    "pattern": {"model__attention": (ExtendedAttention, None), "model__window": (0, 4)},
    "settings": {"model__lora_rank": 2, "model__bias": True, "model__ngrams": 2, "scan": True},
}


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_ablation_preserves_baseline_weights(baseline_weights, ablation):
    assert_paired(initialize_model(create_lm_config(**ABLATIONS[ablation])), baseline_weights)


def test_weights_of_a_custom_part_are_independent_of_the_mesh(baseline_weights):
    config = create_lm_config(model__mlp=EmptyMlp, mesh__fsdp=2, mesh__pipeline=2)
    assert_paired(initialize_model(config, device_count=4), baseline_weights)


def test_deeper_model_preserves_the_first_layers(baseline_weights):
    deeper = initialize_model(create_lm_config(model__layers=8, model__gated=True))
    for name, expected in baseline_weights.items():
        actual = deeper[name][: len(expected)]
        # GPT-2 divides a residual projection by the square root of the depth.
        factor = 2 if name.endswith(("output/kernel", "down/kernel")) else 1
        np.testing.assert_allclose(factor * actual, expected, rtol=1e-6, err_msg=name)


def test_parameters_and_seeds_have_independent_streams(baseline_weights):
    samples = []
    for weights in baseline_weights, initialize_model(create_lm_config(seed=1)):
        for name, weight in weights.items():
            if weight.std():
                rows = weight if name.startswith("stack/") else [weight]
                samples += [row.ravel()[:256] / row.std() for row in rows]
    assert len(samples) >= 26
    assert np.abs(np.corrcoef(samples) - np.eye(len(samples))).max() < 0.3
    assert stats.kstest(np.ravel(samples), "norm").pvalue > 1e-3


SMALL_MODEL = Model(layers=1, width=8, heads=2, patch=4, channels=(8,), depths=(1,))
MODELS = {
    "resnet": functools.partial(ResNet, SMALL_MODEL, 3),
    "vit": functools.partial(ViT, SMALL_MODEL, 8, 3),
    "bert": functools.partial(Bert, SMALL_MODEL, 16, 8, 3),
    "unet": functools.partial(UNet3D, 1, (2, 4), 2),
}


def test_added_parameters_preserve_the_weights_of_every_architecture():
    def build_models(rngs, is_extended):
        """Builds each of `MODELS`, after an extra layer if `is_extended`."""
        models = nnx.Dict()
        for name, build_model in MODELS.items():
            probe = nnx.Linear(2, 2, rngs=rngs) if is_extended else None
            models[name] = build_model(rngs)
            models[name].a_probe = nnx.data(probe)
        return models

    expected, actual = (
        initialize_model(create_custom_config(functools.partial(build_models, is_extended=flag)))
        for flag in (False, True)
    )
    assert_paired(actual, expected)


class KeyIdioms(nnx.Module):
    """Uses each common idiom for random keys. `is_extended` adds a parameter before each."""

    def __init__(self, rngs, is_extended):
        keys = list(jax.random.split(rngs.params(), 3 if is_extended else 2))
        if is_extended:
            self.extra = nnx.Param(jax.random.normal(keys.pop(0), (8,)))
        self.split = nnx.Param(jax.random.normal(keys[0], (8,)))
        self.same_key = nnx.Param(jax.random.normal(keys[0], (8,)))
        self.other_key = nnx.Param(jax.random.normal(keys[1], (8,)))
        self.counts = nnx.Param(jax.random.poisson(rngs.params(), 50.0, (8,)).astype(float))
        self.gamma = nnx.Param(jax.random.gamma(rngs.params(), 2.0, (8,)))
        self.orthogonal = nnx.Param(rngs.fork().orthogonal(4))
        self.difference = nnx.Param(rngs.normal((8,)) - rngs.normal((8,)))
        self.fixed = nnx.Param(jax.random.normal(jax.random.key(7), (8,)))
        self.scalar = nnx.Param(jnp.zeros(()))
        self.encoder = nnx.Linear(4, 4, rngs=rngs)
        self.target = nnx.clone(self.encoder)
        self.tied = self.encoder

        def build_block(key):
            block_rngs = nnx.Rngs(key)
            extra = nnx.Linear(2, 2, rngs=block_rngs) if is_extended else None
            return nnx.Dict(extra=extra, linear=nnx.Linear(4, 4, rngs=block_rngs))

        self.blocks = nnx.vmap(build_block)(jax.random.split(rngs.params(), 3))
        self.replicas = nnx.vmap(build_block)(jnp.broadcast_to(rngs.params(), (3,)))


@pytest.fixture(scope="module")
def idiom_weights():
    return initialize_model(create_custom_config(functools.partial(KeyIdioms, is_extended=False)))


def test_added_parameters_preserve_weights_for_every_key_idiom(idiom_weights):
    config = create_custom_config(functools.partial(KeyIdioms, is_extended=True))
    assert_paired(initialize_model(config), idiom_weights)


def test_weights_sampled_from_the_same_key_remain_equal(idiom_weights):
    np.testing.assert_array_equal(idiom_weights["same_key"], idiom_weights["split"])
    np.testing.assert_array_equal(idiom_weights["target/kernel"], idiom_weights["encoder/kernel"])
    assert len(np.unique(idiom_weights["replicas/linear/kernel"], axis=0)) == 1


def test_independent_samples_remain_different(idiom_weights):
    assert (idiom_weights["other_key"] != idiom_weights["split"]).all()
    assert idiom_weights["difference"].all()
    assert len(np.unique(idiom_weights["blocks/linear/kernel"], axis=0)) == 3


def test_samples_keep_their_distributions(idiom_weights):
    orthogonal = idiom_weights["orthogonal"]
    np.testing.assert_allclose(orthogonal @ orthogonal.T, np.eye(4), atol=1e-5)
    assert 40 < idiom_weights["counts"].mean() < 60


def test_constant_key_is_not_replaced(idiom_weights):
    expected = jax.random.normal(jax.random.key(7), (8,))
    np.testing.assert_allclose(idiom_weights["fixed"], expected, 1e-6)


def test_shared_module_is_stored_once(idiom_weights):
    assert "tied/kernel" not in idiom_weights


def test_initializer_avoids_threefry_for_a_custom_part():
    setup = create_setup(create_lm_config(model__attention=ExtendedAttention))
    lowered = setup.state_factory.create_initializer().lower(setup.derive_key_data("weights"))
    assert "threefry" not in lowered.as_text()


class SharedQueryKey(crossbeam.Attention):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.key = self.query


def test_tied_weights_are_one_parameter(baseline_weights):
    setup = create_setup(create_lm_config(model__attention=(SharedQueryKey, None)))
    model = setup.model_spec.build_standalone_model(initialize_weights(setup))
    tied, untied = (layer.attention for layer in model.stack.layers())
    assert tied.key.kernel is tied.query.kernel
    baseline_count = sum(weight.size for weight in baseline_weights.values())
    assert setup.model_spec.parameter_count == baseline_count - tied.key.kernel.size
    query_kernels = baseline_weights["stack/block/query/kernel"]
    key_kernels = baseline_weights["stack/block/key/kernel"]
    np.testing.assert_array_equal(tied.key.kernel[...], query_kernels[0])
    np.testing.assert_array_equal(untied.key.kernel[...], key_kernels[1])


@pytest.mark.parametrize("attention", [SharedQueryKey, (None, SharedQueryKey)], ids=["all", "odd"])
def test_format_2_run_stores_a_tied_weight_at_both_paths(baseline_weights, attention):
    config = create_lm_config(model__attention=attention)
    workload = workloads.resolve_workload(config, reads_data=False)
    del workload.assets["random_streams.json"]
    specs = RunSetup(workload, create_layout(workload.config)).model_spec.weight_specs
    actual = {path: spec.shape for path, spec in specs.items()}
    assert actual == {path: weight.shape for path, weight in baseline_weights.items()}


class DropoutMlp(crossbeam.MLP):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def test_dropout_masks_are_independent_of_other_parameters_and_layers():
    def compute_masks(**changes):
        model_spec = create_setup(create_lm_config(model__dropout=0.1, **changes)).model_spec
        specs = model_spec.weight_specs
        weights = {path: np.zeros(spec.shape, spec.dtype) for path, spec in specs.items()}
        model = model_spec.build_model(weights, jax.random.key(3))
        mask = model.stack.layers()[1].mlp.dropout(jnp.ones(64))
        return {"model.dropout": jax.random.key_data(model.keys()), "nnx.Dropout": mask}

    expected = compute_masks(model__mlp=DropoutMlp)
    actual = compute_masks(model__mlp=(None, DropoutMlp), workload=ExtendedWorkload)
    assert_paired(actual, expected)
