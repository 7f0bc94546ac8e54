"""usage.py agrees with the settings that the code really reads."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from support.setting_changes import change_setting, get_error_message, is_rejected_as_unread
from support.setting_recorder import WORKLOADS, compute_behavior, make_minimal_config, record_reads
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam import Config, InputError
from crossbeam.config import Data, flatten, override
from crossbeam.experiment.optim.optimizers import OptimizerConfig, create_optimizer
from crossbeam.experiment.optim.schedules import ScheduleConfig, create_schedule

DEFAULTS = flatten(Config())


# The settings of every workload that a short run on one device has no occasion to read.
READ_ON_DEMAND = {
    "workload",
    "steps",
    "epochs",
    "branch_from",
    "scale",
    "deterministic",
    "data.weights",
    "checkpoint.keep",
    "checkpoint.keep_every",
    "stop.bad_steps",
    "mesh.rules",
}


# What each workload reads only in a step that `compute_behavior` leaves out.
READ_LATER = {
    "lm on text": {"tokens", "data.chat_template"},  # The run's length; `predict --chat`.
    "lm on responses": {"data.chat_template"},
    "lm_dpo": {"data.chat_template"},
    "lm_grpo": {"data.chat_template"},
    "bert_pretrain": {"tokens"},
    "bert_classify": {"data.positive"},  # Evaluation.
    "unet3d": {"data.overlap"},
    "synthesis": {"data.label", "data.curriculum", "search.budget", "search.method"},
}


# The settings whose other value states what the workload does anyway.
IMPLIED = {
    "lm on text": {"data.header"},
    "bert_pretrain": {"data.header"},
    "lm on chats": {"data.header", "data.document_mask"},
    "lm_dpo": {"data.header"},
    "lm_grpo": {"data.header"},
    "bert_choice": {"data.task"},
}


@pytest.fixture(scope="module")
def loop_settings(tmp_path_factory):
    """The settings that the training loop reads for any workload. Other tests cover the optimizer."""
    with record_reads() as read_names:
        crossbeam.train(
            make_toy_config(steps=2), tmp_path_factory.mktemp("loop"), log_level="error"
        )
    optimizer = {name for name in DEFAULTS if name.startswith("optimizer.")}
    # The loop reads these only to pass them to a transformer or to a text workload.
    forwarded = {"remat", "scan", "tokens", "kernels"}
    forwarded |= {name for name in DEFAULTS if name.startswith(("model.", "data."))}
    return (read_names - forwarded) | optimizer | READ_ON_DEMAND | {"data.workers"}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_setting_is_read_or_rejected(tmp_path, loop_settings, workload):
    config = make_minimal_config(workload, tmp_path)
    with record_reads() as read_names:
        behavior = compute_behavior(config)
    unread_names = DEFAULTS.keys() - read_names - loop_settings - READ_LATER.get(workload, set())
    unread_names -= IMPLIED.get(workload, set())
    messages = {
        name: get_error_message(change_setting(config, name)) for name in sorted(unread_names)
    }
    field_names = {name: name.rpartition(".")[2] for name in messages}
    assert [name for name, text in messages.items() if field_names[name] not in text] == []

    # Code may also read a setting and ignore it. Forcing one must change nothing.
    for name in sorted(read_names - loop_settings):
        if not is_rejected_as_unread(config, name):
            continue
        try:
            forced = compute_behavior(change_setting(config, name, explicit=False))
        except InputError:
            continue
        assert forced == behavior, name


@pytest.mark.parametrize(
    ("name", "enabling"),
    [
        ("model.ngram_buckets", {"model.ngrams": 2}),
        ("model.lora_scale", {"model.lora_rank": 2}),
        ("model.rotary_base", {"model.positions": "rotary"}),
        ("model.experts_per_token", {"model.experts": 4}),
        ("model.balance", {"model.experts": 4}),
        ("model.balance_rate", {"model.experts": 4}),
        ("model.router_z_loss", {"model.experts": 4}),
        ("model.gates", {"model.experts": 4, "model.experts_per_token": 1}),
    ],
)
def test_conditional_setting_is_rejected_only_where_it_has_no_effect(tmp_path, name, enabling):
    plain = make_minimal_config("lm on text", tmp_path)
    assert compute_behavior(change_setting(plain, name, explicit=False)) == compute_behavior(plain)
    assert is_rejected_as_unread(plain, name)
    enabled = override(plain, enabling)
    assert compute_behavior(change_setting(enabled, name)) != compute_behavior(enabled)


def trace_optimizer(config):
    """Returns the jaxpr of one update and of the learning-rate schedule."""
    optimizer = create_optimizer(
        OptimizerConfig.from_config(config), {"kernel": ("a", "b"), "bias": ("b",)}
    )
    schedule = create_schedule(ScheduleConfig.from_config(config), 100)

    def update(params, step):
        return optimizer.update(params, optimizer.init(params), params)[0], schedule(step)

    return str(jax.make_jaxpr(update)({"kernel": np.ones((2, 2)), "bias": np.ones(2)}, 0))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"name": "muon", "schedule": "constant", "weight_decay": 0.1},
        {"name": "sgd", "schedule": "trapezoid", "batch_scaling": "sqrt"},
        {"name": "lamb", "schedule": "polynomial"},
        {"custom": optax.lion, "schedule": "step", "milestones": (5,)},
        {"custom": optax.lion(0.1), "schedule": "constant"},
    ],
    ids=["adamw", "muon", "sgd", "lamb", "function", "prebuilt"],
)
def test_optimizer_setting_is_rejected_if_and_only_if_it_has_no_effect(text, settings):
    config = Config(data=Data(train=str(text)), optimizer=crossbeam.config.Optimizer(**settings))
    program = trace_optimizer(config)
    applied_by_the_step = ("custom", "frozen", "ema", "clip")
    for field in dataclasses.fields(config.optimizer):
        if field.name in applied_by_the_step:
            continue
        name = f"optimizer.{field.name}"
        has_effect = trace_optimizer(change_setting(config, name)) != program
        assert is_rejected_as_unread(config, name) != has_effect, name
