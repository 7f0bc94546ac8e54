"""A causal model's parts read no later token, no other row and no other document of a row.

A part is the module that `model.attention`, `model.mlp` or `model.layer` sets.
"""

import json

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support.mixing_parts import call_missing_kernel, create_mixer
from support.model_setups import create_setup, load_example_class
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam import InputError
from crossbeam.config import override
from crossbeam.workloads.lm import LanguageModelWorkload


def validate_model(**changes):
    create_setup(make_tiny_config("unread.txt", **changes)).validate()


def read_next_token(x, context):
    return jnp.roll(x, -1, 1)


def sum_earlier_tokens(x, context):
    return x.cumsum(1)


def convolve_by_fft(x, context):
    length = x.shape[1]
    kernel = jnp.fft.rfft(0.9 ** jnp.arange(length), 2 * length)[:, None]
    return jnp.fft.irfft(jnp.fft.rfft(x, 2 * length, axis=1) * kernel, axis=1)[:, :length]


def sum_by_subtraction(x, context):
    """Returns per-document prefix sums, which depend on earlier documents only by rounding."""
    totals = x.cumsum(1)
    starts = (context.positions - context.text_positions)[..., None]
    return totals - jnp.take_along_axis(totals - x, starts, 1)


LEAKS = {
    "next token": read_next_token,
    "sequence mean": lambda x, context: x.mean(1, keepdims=True),
    "weak": lambda x, context: 1e-3 * jnp.roll(x, -1, 1),
    "no gradient": lambda x, context: x * (x == x.max(1, keepdims=True)),
    "last layer only": lambda x, context: jnp.where(context.layer == 1, jnp.roll(x, -1, 1), 0),
    "training only": lambda x, context: x if context.key is None else jnp.roll(x, -1, 1),
    "bfloat16": lambda x, context: x.astype(jnp.bfloat16).mean(1, keepdims=True),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_part_that_reads_later_tokens_is_rejected(leak):
    with pytest.raises(InputError, match="model.mlp=Mixer reads later tokens"):
        validate_model(model__mlp=create_mixer(LEAKS[leak]), model__dropout=0.1)


class CenteredConvolution(nnx.Module):
    def __init__(self, config, rngs):
        self.convolution = nnx.Conv(
            config.width, config.width, 3, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, x, context):
        return self.convolution(x)


class UnmaskedAttention(crossbeam.Attention):
    def weights(self, scores, context):
        return jax.nn.softmax(scores)


class EmptyLayer(crossbeam.Layer):
    pass


class LeakyLayer(crossbeam.Layer):
    def __call__(self, x, context):
        return super().__call__(x, context) + x[:, -1:]


class SequenceNorm(nnx.Module):
    def __call__(self, x):
        return jax.nn.standardize(x, axis=1)


class LeakyWorkload(LanguageModelWorkload):
    def model(self, rngs):
        model = super().model(rngs)
        model.norm = SequenceNorm()
        return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__mlp": (None, CenteredConvolution)}, "model.mlp=CenteredConvolution reads later"),
        (
            {"model__attention": UnmaskedAttention, "model__layer": EmptyLayer},
            "model.attention=UnmaskedAttention reads later",
        ),
        ({"model__layer": LeakyLayer}, "model.layer=LeakyLayer reads later"),
        ({"workload": LeakyWorkload}, "LeakyWorkload's model reads later"),
        ({"model__mlp": create_mixer(lambda x, context: x.mean(0))}, "Mixer reads other rows"),
    ],
)
def test_error_names_the_noncausal_part_and_what_it_reads(changes, message):
    with pytest.raises(InputError, match=message):
        validate_model(model__init="zero_outputs", **changes)


def test_train_rejects_a_noncausal_part_before_writing(tmp_path, text):
    config = make_tiny_config(text, model__mlp=create_mixer(read_next_token))
    with pytest.raises(InputError, match="reads later tokens"):
        crossbeam.train(config, tmp_path / "run")
    assert not list(tmp_path.glob("run/*"))


def test_check_workload_rejects_a_noncausal_part(text):
    config = make_tiny_config(text, model__mlp=create_mixer(read_next_token))
    with pytest.raises(AssertionError, match="reads later tokens"):
        crossbeam.testing.check_workload(config)


@pytest.mark.parametrize("packing", ["document_mask", "chats", "pairs"])
def test_state_that_crosses_documents_is_rejected(tmp_path, text, packing):
    config = make_tiny_config(text, model__mlp=create_mixer(sum_earlier_tokens), data__holdout=0)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = {
        "chats": {"messages": messages},
        "pairs": {"prompt": "a", "chosen": "b", "rejected": "c"},
    }
    if packing == "document_mask":
        config.data.document_mask = True
    else:
        config.data.train = str(tmp_path / "rows.jsonl")
        (tmp_path / "rows.jsonl").write_text(json.dumps(rows[packing]))
    if packing == "pairs":
        override(config, {"workload": "lm_dpo", "data.text": "prompt,chosen,rejected"})
    with pytest.raises(InputError, match="model.mlp=Mixer carries state .* context.segment_ids"):
        crossbeam.train(config, tmp_path / "run")


class FixedMask(nnx.Module):
    """Takes only rows of 16 tokens, and is causal only while its mask is frozen."""

    def __init__(self, config, rngs):
        self.mask = nnx.Param(jnp.tri(16))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, context):
        return self.dropout(self.mask[...] @ x)


CAUSAL_PARTS = {
    "recurrent": {"model__mlp": create_mixer(sum_earlier_tokens)},
    "fft": {"model__mlp": create_mixer(convolve_by_fft), "data__seq_len": 128},
    "bfloat16 rounding": {
        "model__mlp": create_mixer(lambda *args: convolve_by_fft(*args).astype(jnp.bfloat16)),
        "precision": "bfloat16",
    },
    "float32 rounding": {
        "model__mlp": create_mixer(sum_by_subtraction),
        "data__seq_len": 512,
        "data__document_mask": True,
    },
    "frozen mask": {"model__mlp": FixedMask, "optimizer__frozen": "mlp/mask"},
    "experts, windows and dropout": {
        "model__layer": EmptyLayer,
        "model__experts": 4,
        "model__window": (3,),
        "model__dropout": 0.2,
        "model__attention_dropout": 0.2,
        "data__document_mask": True,
    },
    "examples": {
        "model__attention": load_example_class("alibi", "Alibi"),
        "model__mlp": (
            load_example_class("switch_mlp", "SwitchMLP"),
            load_example_class("recurrent_mlp", "RecurrentMLP"),
        ),
        "data__document_mask": True,
    },
}


@pytest.mark.parametrize("part", CAUSAL_PARTS)
def test_causal_part_is_accepted(part, caplog):
    validate_model(**CAUSAL_PARTS[part])
    assert "could not be checked" not in caplog.text


def validate_bfloat16_only_part(mix):
    """Validates a part that raises a TypeError unless its input is bfloat16."""

    def mix_in_bfloat16(x, context):
        return mix(jax.lax.add(x, jnp.zeros(x.shape, jnp.bfloat16)), context)

    validate_model(model__mlp=create_mixer(mix_in_bfloat16), precision="bfloat16")


def test_causal_bfloat16_only_part_is_accepted(caplog):
    validate_bfloat16_only_part(sum_earlier_tokens)
    assert "could not be checked" not in caplog.text


def test_noncausal_bfloat16_only_part_is_rejected():
    with pytest.raises(InputError, match="reads later tokens"):
        validate_bfloat16_only_part(read_next_token)


def test_part_that_fails_to_compile_logs_a_warning(caplog):
    validate_model(model__mlp=create_mixer(call_missing_kernel))
    assert "could not be checked" in caplog.text


def test_wide_part_is_checked_at_a_small_width():
    widths = []

    def record_width(x, context):
        widths.append(x.shape[-1])
        return read_next_token(x, context)

    with pytest.raises(InputError, match="reads later tokens"):
        validate_model(model__mlp=create_mixer(record_width), model__width=8192, model__heads=64)
    assert max(widths) == 256


def test_result_is_cached_until_the_part_changes(monkeypatch):
    def create_shift(distance):
        return create_mixer(lambda x, context: jnp.roll(x, distance, 1))

    validate_model(model__mlp=create_shift(0))
    with monkeypatch.context() as patch:
        patch.delattr(jax.stages.Lowered, "compile")
        validate_model(model__mlp=create_shift(0))
    with pytest.raises(InputError, match="reads later tokens"):
        validate_model(model__mlp=create_shift(1))  # It wraps around, from the last token.
