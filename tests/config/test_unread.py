"""Which unread values are accepted, and which are rejected as the choice of the user.

A setting is unread if the workload never uses its value, as `lm` never uses `dpo.beta`.
"""

import dataclasses

import pytest
from support.setting_changes import get_error_message, is_rejected_as_unread
from support.setting_recorder import compute_behavior, make_minimal_config
from support.tiny_configs import make_tiny_config
from support.tiny_models import write_llama_checkpoint
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam import Config
from crossbeam.config import Dpo, Model, flatten, override, recipes, unread

DEFAULTS = flatten(Config())


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        ("lm on text", {"data.eval": "other.txt", "data.holdout": 0}),
        ("lm on text", {"data.header": True}),
        ("lm on text", {"batch_size": 8, "microbatches": 2, "device_batch": 4}),
        ("lm on text", {"optimizer.schedule": "constant", "optimizer.final_scale": 1}),
        ("lm on text", {"optimizer.schedule": "constant", "optimizer.cooldown": 0}),
        ("lm on text", {"optimizer.schedule": "linear", "optimizer.power": 1}),
        ("lm on text", {"optimizer.name": "adamw", "optimizer.lr": 1, "optimizer.adam_lr": 1}),
        ("lm on chats", {"data.document_mask": True}),
        ("bert_choice", {"data.task": "classes"}),
        ("resnet", {"scan": False}),
        ("synthesis", {"data.holdout": 0}),
    ],
)
def test_unread_value_that_matches_the_actual_behavior_is_accepted(tmp_path, workload, settings):
    assert not get_error_message(override(make_minimal_config(workload, tmp_path), settings))


def test_data_header_is_rejected_for_plain_text_with_a_numbered_column(text):
    assert is_rejected_as_unread(make_tiny_config(text, data__text="0"), "data.header")


def test_only_a_transformer_width_must_be_divisible_by_heads(tmp_path):
    resnet = override(make_minimal_config("resnet", tmp_path), {"model.width": 30})
    assert compute_behavior(resnet)[0]["stem/convolution/kernel"][-1] == 30
    assert not get_error_message(make_toy_config(model__width=30))
    assert "model.heads=4" in get_error_message(Config(model=Model(width=30)))


@pytest.mark.parametrize("name", recipes.list_recipes())
def test_recipe_sets_no_unread_setting(name):
    config = recipes.get_config(name)
    unread.validate_settings_are_read(config, unread.find_user_settings(config))


def test_recipe_value_stays_accepted_when_a_flag_leaves_it_unread():
    flags = ["--config.optimizer.name=adamw", "--config.model.ngrams=1"]
    config = recipes.apply_flags(recipes.get_config("lm_tiny"), flags)
    assert not get_error_message(config)
    replaced = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, lr=1))
    assert not get_error_message(replaced)
    assert not get_error_message(
        override(config, {"optimizer.adam_lr": DEFAULTS["optimizer.adam_lr"]})
    )
    assert is_rejected_as_unread(config, "optimizer.adam_lr")


def test_constructor_argument_counts_as_a_user_setting(tmp_path):
    assert "dpo.beta=5" in get_error_message(Config(dpo=Dpo(beta=5)))
    path = tmp_path / "recipe.py"
    source = (
        "from crossbeam.config import *\ndef get_config(): return Config(optimizer=Optimizer({}))"
    )
    path.write_text(source.format("momentum=0.5"))
    assert "optimizer.momentum=0.5" in get_error_message(recipes.get_config(path))
    path.write_text(source.format("name='sgd', momentum=0.5"))
    assert not get_error_message(override(recipes.get_config(path), {"optimizer.name": "adamw"}))


def test_custom_code_may_read_any_setting():
    assert not get_error_message(make_toy_config(dpo__beta=5, model__patch=3))
    with_part = Config(model=Model(mlp=crossbeam.MLP, patch=3))
    assert not get_error_message(with_part)
    assert is_rejected_as_unread(with_part, "dpo.beta")


def test_setting_that_init_from_replaces_is_rejected(tmp_path):
    source = str(write_llama_checkpoint(tmp_path / "llama"))
    assert not get_error_message(
        Config(init_from=source, model=Model(layers=1, rotary_base=10_000))
    )
    assert "model.layers=3 has no effect" in get_error_message(
        Config(init_from=source, model=Model(3))
    )
    assert is_rejected_as_unread(Config(init_from=source), "model.ngram_buckets")
