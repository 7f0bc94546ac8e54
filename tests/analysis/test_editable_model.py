"""An edit of `run.model` or `run.weights` applies to everything that the run computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.tiny_configs import make_tiny_config
from support.toy_workloads import PointSource, make_toy_config

import crossbeam


@pytest.fixture(scope="module")
def language_model_directory(tmp_path_factory, text):
    return crossbeam.train(make_tiny_config(text), tmp_path_factory.mktemp("lm")).workdir


@pytest.fixture(scope="module")
def regression_directory(tmp_path_factory):
    return crossbeam.train(make_toy_config(), tmp_path_factory.mktemp("regression")).workdir


@pytest.fixture
def regression_run(regression_directory):
    run = crossbeam.load(regression_directory, config=make_toy_config())
    run.evaluate()  # An edit must also invalidate what this call has cached.
    return run


class FeatureMean(nnx.Module):
    def __call__(self, x):
        return x.mean(-1, keepdims=True)


def compute_expected_loss(predict):
    """Returns the mean squared error of `predict` on the toy workload's evaluation data."""
    examples = [PointSource(13)[index] for index in range(13)]
    return np.mean([(predict(example["x"]) - example["y"]) ** 2 for example in examples])


def test_zeroed_parameters_give_uniform_distribution(language_model_directory):
    run = crossbeam.load(language_model_directory)
    assert run.predict("the", max_tokens=3, temperature=0) != "the"
    nnx.update(run.model, jax.tree.map(jnp.zeros_like, nnx.state(run.model, nnx.Param)))
    assert run.evaluate()["eval/loss"] == pytest.approx(np.log(256))
    # The argmax of equal logits is token 0, which ends a text.
    assert run.predict("the", max_tokens=3, temperature=0) == "the"


def test_variable_assignment_applies_to_evaluation_and_weights(regression_run):
    regression_run.model.out.kernel[...] = 0
    regression_run.model.out.bias[...] = np.array([2.0])
    expected = compute_expected_loss(lambda x: 2)
    assert regression_run.evaluate()["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert regression_run.weights["out/bias"].tolist() == [2]


def test_weight_assignment_applies_to_evaluation_and_model(regression_run):
    model = regression_run.model
    weights = regression_run.weights
    weights["out/kernel"] = np.zeros((16, 1))
    weights["out/bias"] = np.full(1, 3.0)
    expected = compute_expected_loss(lambda x: 3)
    assert regression_run.per_example()["loss"].mean() == pytest.approx(expected, rel=1e-5)
    assert model.out.bias[...].tolist() == [3]


def replace_submodules(run):
    """Replaces both layers of the toy model, and returns the new hidden layer's kernel."""
    hidden = nnx.Linear(8, 4, rngs=nnx.Rngs(1))
    run.model.hidden = hidden
    run.model.out = FeatureMean()
    return np.asarray(hidden.kernel[...])


def test_replaced_submodule_applies_to_evaluation(regression_run):
    kernel = replace_submodules(regression_run)
    expected = compute_expected_loss(lambda x: np.maximum(x @ kernel, 0).mean())
    assert regression_run.evaluate()["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_export_rejects_replaced_submodule(regression_run):
    replace_submodules(regression_run)
    with pytest.raises(crossbeam.InputError, match="modules, attributes or shapes were edited"):
        regression_run.export("stablehlo", "unused")


@pytest.mark.parametrize(
    ("name", "message"), [("out/kernal", "did you mean out/kernel"), ("out/kernel", "has shape")]
)
def test_weight_with_wrong_name_or_shape_is_rejected(regression_run, name, message):
    regression_run.weights[name] = np.zeros(3)
    with pytest.raises(crossbeam.InputError, match=message):
        regression_run.evaluate()


def test_load_applies_custom_part_to_run_trained_without_it(language_model_directory, text):
    class ZeroAttention(crossbeam.Attention):
        def attend(self, q, k, v, context):
            return 0 * super().attend(q, k, v, context)

    reference_run = crossbeam.load(language_model_directory)
    original_loss = reference_run.evaluate()["eval/loss"]
    reference_run.weights["stack/block/output/kernel"] *= 0
    expected = reference_run.evaluate()["eval/loss"]
    assert expected != pytest.approx(original_loss, rel=1e-3)

    config = make_tiny_config(text, model__attention=ZeroAttention)
    ablated_run = crossbeam.load(language_model_directory, config=config)
    assert ablated_run.evaluate()["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_edit_of_one_layer_matches_edit_of_stacked_weight(language_model_directory):
    edited_by_layer = crossbeam.load(language_model_directory)
    edited_by_layer.model.stack.layers()[1].mlp.down.kernel[...] = 0

    edited_by_path = crossbeam.load(language_model_directory)
    kernel = edited_by_path.weights["stack/block/down/kernel"]
    assert kernel[1].any()
    edited_by_path.weights["stack/block/down/kernel"] = kernel.at[1].set(0)

    assert edited_by_layer.evaluate() == edited_by_path.evaluate()
