"""`check_workload` accepts every built-in workload, and names the defect of a broken one."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import ROOT
from support.tiny_configs import (
    make_image_config,
    make_synthesis_config,
    make_table_config,
    make_tiny_config,
    make_volume_config,
)
from support.toy_workloads import (
    AugmentedWorkload,
    OnPolicyWorkload,
    make_toy_config,
    make_variant_config,
)

from crossbeam.testing import check_workload


class LinenMlp(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(linen.relu(linen.Dense(16)(x)))[..., 0]


def create_linen_model(self, rngs):
    return nnx.bridge.ToNNX(LinenMlp(), rngs=rngs).lazy_init(jnp.zeros((1, 8)))


# Each takes the path of a text file, and may write more data beside it.
CONFIG_FACTORIES = {
    "lm": lambda text: make_tiny_config(
        text, batch_size=16, model__ngrams=3, optimizer__name="muon"
    ),
    "lm_finetune": lambda text: make_table_config(
        "lm_finetune", text.parent, data__label="reply", data__seq_len=16
    ),
    "example": lambda text: ROOT / "examples/spirals.py",
    "augmented": lambda text: make_toy_config(AugmentedWorkload),
    "on_policy": lambda text: make_toy_config(OnPolicyWorkload),
    "linen": lambda text: make_variant_config(model=create_linen_model),
}
SLOW_CONFIG_FACTORIES = {
    "bert_pretrain": lambda text: make_table_config(
        "bert_pretrain", text.parent, data__train=text, batch_size=16
    ),
    "bert_classify": lambda text: make_table_config(
        "bert_classify", text.parent, data__seq_len=16, model__dropout=0.1
    ),
    "bert_choice": lambda text: make_table_config(
        "bert_choice",
        text.parent,
        data__text="text,other,third",
        data__label="right",
        data__seq_len=16,
    ),
    "vit": lambda text: make_image_config("vit", text.parent, batch_size=16, data__mixup=0.5),
    "resnet": lambda text: make_image_config("resnet", text.parent),
    "unet3d": lambda text: make_volume_config(text.parent),
    "synthesis": lambda text: make_synthesis_config(),
}


@pytest.mark.parametrize(
    "name",
    [
        *CONFIG_FACTORIES,
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CONFIG_FACTORIES),
    ],
)
def test_correct_workload_passes(name, text):
    make_config = (CONFIG_FACTORIES | SLOW_CONFIG_FACTORIES)[name]
    check_workload(make_config(text))


def test_unseeded_randomness_in_transform_fails():
    def randomize_target(self, example, rng, training):
        return example | {"y": np.float32(random.random())}

    with pytest.raises(AssertionError, match="same each time"):
        check_workload(make_variant_config(transform=randomize_target))


def test_state_outside_the_model_fails():
    def shift_later_targets(self, example, rng, training):
        self.call_count = getattr(self, "call_count", 0) + 1
        offset = 1 if self.call_count > 20 else 0
        return example | {"y": example["y"] + offset}

    with pytest.raises(AssertionError, match="resumed run must end"):
        check_workload(make_variant_config(transform=shift_later_targets))


def test_loss_that_mixes_examples_fails():
    def compute_centered_loss(self, model, batch):
        return jnp.square(model(batch["x"] - batch["x"].mean(0)))

    with pytest.raises(AssertionError, match="others in its batch"):
        check_workload(make_variant_config(loss=compute_centered_loss))
