"""An export as `hf` computes the same function as the model, or is not written."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.datasets import write_table
from support.tiny_configs import make_finetune_config, make_table_config, make_tiny_config
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam.interop.hf import safetensors_export
from crossbeam.models.language_model import LanguageModel
from crossbeam.workloads.lm import LanguageModelWorkload

LLAMA_SETTINGS = {"model__activation": "silu", "model__gated": True, "model__kv_heads": 1}
GPT2_SETTINGS = {
    "model__positions": "learned",
    "model__norm": "layer",
    "model__activation": "gelu_tanh",
    "model__bias": True,
}


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def base_run(tmp_path_factory, text):
    config = make_tiny_config(text, **LLAMA_SETTINGS)
    return crossbeam.train(config, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, base_run):
    """A sharded LoRA run on an export of `base_run`, resumed after that export was moved away."""
    directory = tmp_path_factory.mktemp("lora")
    source = directory / "source"
    base_run.export("hf", source)
    config = make_table_config(
        "lm_finetune", directory, init_from=source, data__label="reply", data__seq_len=16
    )
    config.model.lora_rank = 2
    config.mesh.fsdp = 4
    config.optimizer.schedule = "constant"
    crossbeam.train(config, directory / "run")
    source.rename(directory / "moved")
    config.steps += 1
    return crossbeam.train(config, directory / "run")


def test_lora_run_inherits_architecture_and_learns(lora_run):
    assert lora_run.config.model.gated
    losses = lora_run.metrics["train/loss"]
    assert losses.iloc[-1] < losses.iloc[0]


def test_lora_run_preserves_base_weights(base_run, lora_run):
    for path, expected in base_run.weights.items():
        assert np.array_equal(lora_run.weights[path], expected), path


def test_export_merges_lora_adapters(base_run, lora_run, text, tmp_path):
    lora_run.export("hf", tmp_path / "merged")
    config = make_tiny_config(text, init_from=tmp_path / "merged", steps=0)
    merged_run = crossbeam.train(config, tmp_path / "run")
    token_ids = np.arange(16)[None] + 97
    merged_logits = merged_run.model(token_ids)
    np.testing.assert_allclose(merged_logits, lora_run.model(token_ids), atol=1e-4)
    assert not np.allclose(merged_logits, base_run.model(token_ids), atol=1e-2)


def test_export_that_fails_verification_is_deleted(base_run, tmp_path, monkeypatch):
    convert_weights = safetensors_export.convert_weights

    def convert_and_double(*args):
        return ((name, 2 * tensor) for name, tensor in convert_weights(*args))

    monkeypatch.setattr(safetensors_export, "convert_weights", convert_and_double)
    with pytest.raises(crossbeam.Error, match="differs from the model"):
        base_run.export("hf", tmp_path / "hf")
    assert not list(tmp_path.iterdir())


def test_setting_that_no_family_has_is_rejected_without_output(tmp_path, text):
    config = make_tiny_config(text, **LLAMA_SETTINGS, model__ngrams=2, steps=0)
    run = crossbeam.train(config, tmp_path / "run")
    with pytest.raises(crossbeam.InputError, match="model.ngrams=2"):
        run.export("hf", tmp_path / "hf")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


class LearnedShiftModel(LanguageModel):
    def __init__(self, *args):
        super().__init__(*args)
        self.extra = nnx.Param(jnp.full((), 12.0))

    def __call__(self, tokens):
        return super().__call__(tokens) + self.extra[...]


class ConstantShiftModel(LanguageModel):
    def __call__(self, tokens):
        return super().__call__(tokens) + 12


@pytest.mark.parametrize(
    ("model_class", "message"),
    [
        (LearnedShiftModel, "no tensor for the weight extra"),
        (ConstantShiftModel, "differs from the model"),
    ],
)
def test_subclass_that_family_cannot_express_is_rejected(tmp_path, text, model_class, message):
    class CustomWorkload(LanguageModelWorkload):
        def model(self, rngs):
            return model_class(self.config.model, 256, 16, rngs)

    config = make_tiny_config(text, workload=CustomWorkload, steps=0, **GPT2_SETTINGS)
    run = crossbeam.train(config, tmp_path / "run")
    with pytest.raises(crossbeam.Error, match=message):
        run.export("hf", tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


@pytest.fixture(scope="module")
def chat_directory(tmp_path_factory):
    """Contains a chat model in source/. `chat_run` fine-tunes it, and exports that to hf/."""
    directory = tmp_path_factory.mktemp("chat")
    write_llama_checkpoint(directory / "source", eos="<|end|>", attention_dropout=0.25)
    return directory


@pytest.fixture(scope="module")
def chat_run(chat_directory):
    path = write_table(chat_directory / "a.csv", [("the", " fox")], "text,reply")
    config = make_finetune_config(chat_directory / "source", path, data__label="reply", steps=1)
    run = crossbeam.train(config, chat_directory / "run")
    run.export("hf", chat_directory / "hf")
    return run


def test_chat_export_stops_at_trained_end_token(chat_directory, chat_run):
    targets = chat_run.batch(1)[0]["targets"]
    assert targets[targets >= 0][-1] == 3
    assert read_json(chat_directory / "hf/config.json")["eos_token_id"] == 3
    assert read_json(chat_directory / "hf/generation_config.json")["eos_token_id"] == [3, 2]


@pytest.mark.usefixtures("chat_run")
def test_chat_export_preserves_source_settings(chat_directory):
    assert read_json(chat_directory / "hf/config.json")["attention_dropout"] == 0.25
    assert read_json(chat_directory / "hf/generation_config.json")["temperature"] == 0.6


@pytest.mark.usefixtures("chat_run")
def test_chat_export_preserves_template(chat_directory):
    expected = (chat_directory / "source/chat_template.jinja").read_text()
    assert (chat_directory / "hf/chat_template.jinja").read_text() == expected


def test_zero_dropout_of_source_survives_fine_tuning_with_dropout(tmp_path, text):
    first_run = crossbeam.train(make_tiny_config(text, steps=0, **GPT2_SETTINGS), tmp_path / "a")
    first_run.export("hf", tmp_path / "first")
    config = make_finetune_config(tmp_path / "first", text, data__seq_len=16, model__dropout=0.3)
    crossbeam.train(config, tmp_path / "b").export("hf", tmp_path / "second")
    hf_config = read_json(tmp_path / "second/config.json")
    assert [hf_config.get(f"{name}_pdrop") for name in ("attn", "embd", "resid")] == [0, 0, 0]
