"""The settings that `lm_pretrain` derives from `model.layers`."""

from support.tiny_configs import resolve_workload

import crossbeam
from crossbeam.config import override


def resolve_config(settings):
    return resolve_workload(override(crossbeam.get_config("lm_pretrain"), settings)).config


def test_width_heads_and_tokens_follow_the_depth():
    config = resolve_config({"model.layers": 4})
    assert (config.model.width, config.model.heads) == (256, 4)
    assert (config.tokens, config.steps) == (20 * 12 * 4 * 256**2, None)


def test_explicit_batch_size_overrides_the_derived_one():
    config = resolve_config({"model.layers": 24, "batch_size": 7})
    assert (config.model.width, config.batch_size) == (1536, 7)


def test_deeper_model_has_a_lower_adam_learning_rate():
    shallow_config = resolve_config({"model.layers": 4})
    deep_config = resolve_config({"model.layers": 24, "batch_size": 7})
    assert deep_config.optimizer.adam_lr < shallow_config.optimizer.adam_lr


def test_explicit_steps_override_the_token_budget():
    assert resolve_config({"steps": 5}).steps == 5
