"""Sown losses and statistics reach the step, and depend on neither the layout nor padding."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.model_setups import load_example_class
from support.tiny_configs import make_tiny_config
from support.tiny_models import create_random_module

import crossbeam
from crossbeam import workloads
from crossbeam.models.transformer import sowing
from crossbeam.workloads.lm_chat import ChatSftWorkload
from crossbeam.workloads.lm_sft import SftWorkload

TOKENS = np.array([[3, 1, 4, 1, 5, 9]])
WORKLOADS = {"chat": ChatSftWorkload, "responses": SftWorkload, "dpo": "lm_dpo", "grpo": "lm_grpo"}
SOWING_PARTS = {
    "model__mlp": (None, load_example_class("switch_mlp", "SwitchMLP")),
    "model__layer": load_example_class("activation_statistics", "InstrumentedLayer"),
}


def train_sowing_model(workdir, text, **changes):
    """Returns the training metrics of a model whose layers and odd MLPs sow values."""
    config = make_tiny_config(
        text,
        steps=3,
        batch_size=16,
        data__holdout=0,
        model__layers=4,
        model__window=(5, 0),
        model__init="gpt2",
        **SOWING_PARTS | changes,
    )
    return crossbeam.train(config, workdir).metrics.filter(like="train/")


@pytest.fixture(scope="module")
def unrolled_metrics(tmp_path_factory, text):
    return train_sowing_model(tmp_path_factory.mktemp("unrolled"), text)


@pytest.fixture(
    scope="module",
    params=[
        {"scan": True, "remat": "full", "microbatches": 2},
        {"mesh__pipeline": 2, "mesh__tensor": 2},
    ],
    ids=["scan", "pipeline"],
)
def looped_metrics(request, tmp_path_factory, text):
    return train_sowing_model(tmp_path_factory.mktemp("looped"), text, **request.param)


def test_statistics_are_logged_for_the_layers_that_sow_them(looped_metrics):
    assert {"train/rms/layer_3", "train/busiest_expert/layer_1"} <= set(looped_metrics)
    assert "train/busiest_expert/layer_0" not in looped_metrics


def test_sown_values_are_independent_of_the_layout(looped_metrics, unrolled_metrics):
    actual = looped_metrics[unrolled_metrics.columns]
    np.testing.assert_allclose(actual, unrolled_metrics, rtol=2e-4)


def test_sown_loss_is_added_to_the_task_loss(looped_metrics):
    expected = looped_metrics["train/loss/task"] + looped_metrics["train/loss/balance"]
    np.testing.assert_allclose(expected, looped_metrics["train/loss"], rtol=1e-6)


class RegularizedMlp(crossbeam.MLP):
    """Has a scalar whose loss is least at the layer's index plus 1."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.offset = nnx.Param(jnp.zeros(()))

    def __call__(self, x, context):
        crossbeam.sow("loss/offset", (self.offset[...] - context.layer - 1) ** 2)
        return super().__call__(x, context)


def test_sown_loss_is_summed_over_layers_and_minimized(tmp_path, text):
    config = make_tiny_config(
        text,
        steps=1,
        model__mlp=RegularizedMlp,
        optimizer__name="sgd",
        optimizer__momentum=0,
        optimizer__clip=0,
        optimizer__schedule="constant",
    )
    run = crossbeam.train(config, tmp_path)
    assert run.metrics["train/loss/offset"][0] == 5
    np.testing.assert_allclose(run.weights["stack/block/mlp/offset"], [0.02, 0.04], rtol=1e-5)


def create_batch(workload_name, padding_count):
    def pad_rows(array):
        return np.pad(array, ((0, 0), (0, padding_count)), constant_values=-1)

    batch = {"tokens": pad_rows(TOKENS), "targets": pad_rows(TOKENS + 1)}
    if workload_name == "grpo":
        scores = np.array([[0.0, 1.0]])
        groups = {name: np.stack([rows, rows], 1) for name, rows in batch.items()}
        return groups | {"rewards": scores, "advantages": scores}
    return batch | {"documents": pad_rows([[0, 0, 0, 1, 1, 1]]), "label": np.zeros((1, 2))}


class ActivationLossLayer(crossbeam.Layer):
    def __call__(self, x, context):
        crossbeam.sow("loss/activation", jnp.square(x))
        return super().__call__(x, context)


@pytest.mark.parametrize("workload_name", WORKLOADS)
def test_sown_values_exclude_padding(workload_name):
    config = make_tiny_config(
        workload=WORKLOADS[workload_name],
        model__layers=1,
        model__experts=4,
        model__layer=ActivationLossLayer,
    )
    workload = workloads.create_workload(config, {})
    model = create_random_module(lambda: workload.model(nnx.Rngs(0)))

    @jax.jit
    def compute_sown_values(model, batch):
        with sowing.collect_sown_values() as sown_values:
            workload.loss(model, batch)
        return sown_values

    expected = compute_sown_values(model, create_batch(workload_name, 0))
    actual = compute_sown_values(model, create_batch(workload_name, 10))
    # The router's bias is updated from `expert_load`.
    assert {"loss/balance", "loss/router_z", "expert_load/layer_0", "loss/activation"} <= {*actual}
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, err_msg=name)


class PaddingCountingMlp(crossbeam.MLP):
    def __call__(self, x, context):
        crossbeam.sow("padding", context.is_padding.sum(1))
        crossbeam.sow("documents", context.segment_ids.max(1) + 1)
        return super().__call__(x, context)


def test_context_describes_the_padding_and_documents_of_packed_chats(tmp_path):
    path = tmp_path / "chats.jsonl"
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in "ab"
    ]
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    config = make_tiny_config(
        path,
        steps=1,
        data__seq_len=256,
        data__holdout=0,
        model__layers=1,
        model__mlp=PaddingCountingMlp,
    )
    run = crossbeam.train(config, tmp_path / "run")
    padding_count = (run.batch(1)[0]["tokens"] < 0).sum()
    assert padding_count > 0
    assert run.metrics["train/padding/layer_0"][0] == padding_count
    assert run.metrics["train/documents/layer_0"][0] == 2
