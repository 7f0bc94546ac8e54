"""Every tensor of a checkpoint that affects the output is loaded, or raises an error."""

import json
import logging
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support.datasets import write_color_images, write_table
from support.model_files import (
    INPUT_TABLE,
    OUTPUT_TABLE,
    create_run_setup,
    read_tensors,
    read_weights,
    update_tensors,
)
from support.tiny_configs import make_finetune_config
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam import InputError
from crossbeam.config import override
from crossbeam.interop.hf import safetensors_import
from crossbeam.interop.hf.checkpoint import HfCheckpoint
from crossbeam.interop.hf.families import FAMILIES

COMMON_SIZES = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
SIZES_BY_FAMILY = {
    "distilbert": {"hidden_dim": 24},
    "gemma3_text": {"head_dim": 8},
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "vit": {"image_size": 8, "patch_size": 4},
}
DECODER_FAMILIES = [name for name, family in FAMILIES.items() if family.kind == "decoder"]
MLM_DECODER_BY_FAMILY = {
    "bert": "cls.predictions.decoder",
    "roberta": "lm_head.decoder",
    "xlm-roberta": "lm_head.decoder",
}


def load_decoder_weights(source, text):
    return read_weights(create_run_setup(make_finetune_config(source, text)))


def test_distinct_output_table_overrides_tied_flag_and_is_exported(tmp_path, text):
    source = write_llama_checkpoint(tmp_path / "llama", tie_word_embeddings=True)
    tensors = read_tensors(source)
    run = crossbeam.train(make_finetune_config(source, text), tmp_path / "run")
    np.testing.assert_array_equal(run.weights["head/embedding"], tensors[OUTPUT_TABLE])
    np.testing.assert_array_equal(run.model.head_VxW, tensors[OUTPUT_TABLE])
    run.export("hf", tmp_path / "hf")
    np.testing.assert_equal(read_tensors(tmp_path / "hf"), tensors)
    assert json.loads((tmp_path / "hf/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("removed_name", [None, INPUT_TABLE, OUTPUT_TABLE])
def test_tied_tables_load_as_one_weight_under_either_name(tmp_path, text, removed_name):
    source = write_llama_checkpoint(tmp_path / "llama", tie_word_embeddings=True)
    table = read_tensors(source)[INPUT_TABLE]
    changes = {OUTPUT_TABLE: table}
    if removed_name:
        changes[removed_name] = None
    update_tensors(source, changes)
    weights = load_decoder_weights(source, text)
    assert "head/embedding" not in weights
    np.testing.assert_array_equal(weights["tokens/embedding"], table)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("lm_head.bias", np.ones(128, np.float32)),
        ("lm_head.weight_scale", np.ones(1, np.float32)),
        ("model.layers.0.self_attn.bias", np.ones(16, np.float32)),
        ("model.layers.0.mlp.score.weight", np.ones(16, np.float32)),
        ("model.layers.0.mlp.up_proj.weight", np.ones((32, 16), np.int8)),
        ("norm.weight", np.full(16, 2, np.float32)),
    ],
)
def test_unloadable_tensor_is_rejected_by_name(tmp_path, text, name, tensor):
    source = write_llama_checkpoint(tmp_path / "llama")
    update_tensors(source, {name: tensor})
    with pytest.raises(InputError, match=name):
        load_decoder_weights(source, text)


def test_train_rejects_tensor_with_no_weight(tmp_path, text):
    source = write_llama_checkpoint(tmp_path / "llama")
    update_tensors(source, {"model.layers.0.self_attn.q_norm.weight": np.ones(8)})
    with pytest.raises(InputError, match="q_norm"):
        crossbeam.train(make_finetune_config(source, text), tmp_path / "run")


@pytest.mark.parametrize(
    ("path", "shape", "message"),
    [
        ("stack/block/up/kernel", (2, 16, 32), "model.layers.1.mlp.up_proj.weight is missing"),
        ("norm/scale", (17,), r"model.norm.weight has shape \[16\], not \[17\]"),
    ],
)
def test_missing_or_misshapen_tensor_is_rejected_by_name(tmp_path, path, shape, message):
    checkpoint = HfCheckpoint(str(write_llama_checkpoint(tmp_path / "llama")), "model")
    weights = {path: np.zeros(shape), "head/embedding": np.zeros((128, 16))}
    with pytest.raises(InputError, match=message):
        safetensors_import.create_readers(
            checkpoint, FAMILIES["llama"], "CausalLM", weights, optional_pattern="^classifier"
        )


def test_unused_head_is_logged_once_and_buffer_never(tmp_path, text, caplog, monkeypatch):
    source = write_llama_checkpoint(tmp_path / "llama")
    buffer_name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    update_tensors(source, {"score.weight": np.ones((1, 16), np.float32), buffer_name: np.ones(4)})
    monkeypatch.setattr(logging.getLogger("crossbeam"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("crossbeam"), "propagate", False)
    with caplog.at_level(logging.INFO, "crossbeam"):
        load_decoder_weights(source, text)
    assert caplog.text.count("score.weight") == 1
    assert buffer_name not in caplog.text


def test_peft_adapter_in_model_directory_is_rejected(tmp_path, text):
    source = write_llama_checkpoint(tmp_path / "llama")
    (source / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match=r"adapter_config\.json"):
        create_run_setup(make_finetune_config(source, text))


def test_missing_shard_with_only_output_table_is_rejected(tmp_path, text):
    source = write_llama_checkpoint(tmp_path / "llama", tie_word_embeddings=True)
    tensors = read_tensors(source)
    del tensors[OUTPUT_TABLE]
    (source / "model.safetensors").unlink()
    safetensors.numpy.save_file(tensors, source / "body.safetensors")
    weight_map = dict.fromkeys(tensors, "body.safetensors") | {OUTPUT_TABLE: "head.safetensors"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(InputError, match=r"head\.safetensors"):
        load_decoder_weights(source, text)


@pytest.fixture(scope="module")
def copy_random_model(tmp_path_factory):
    """A function that copies a small random model, as transformers saves it, to a directory."""
    import torch
    import transformers

    cache_directory = tmp_path_factory.mktemp("models")

    def copy_model(family, task, output_directory):
        """Copies a tiny random transformers model, which is built once, to `output_directory`."""
        model_directory = cache_directory / f"{family}-{task}"
        if not model_directory.exists():
            torch.manual_seed(0)
            sizes = COMMON_SIZES | SIZES_BY_FAMILY.get(family, {})
            config = transformers.AutoConfig.for_model(family, **sizes, tie_word_embeddings=True)
            model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
            model.save_pretrained(model_directory)
        return shutil.copytree(model_directory, output_directory)

    return copy_model


def create_task_and_config(family, text, directory):
    """Returns transformers' name of a task of `family`, and a config that loads directory/source."""
    source = directory / "source"
    kind = FAMILIES[family].kind
    if kind == "decoder":
        return "CausalLM", make_finetune_config(source, text)
    if kind != "encoder":
        settings = {"init_from": str(source), "data.train": str(write_color_images(directory))}
        return "ImageClassification", override(crossbeam.get_config(kind), settings)
    settings = {"init_from": str(source), "data.tokenizer": "bytes", "data.seq_len": 16}
    if family in MLM_DECODER_BY_FAMILY:
        config = crossbeam.get_config("bert_pretrain")
        return "MaskedLM", override(config, settings | {"data.train": str(text)})
    path = write_table(directory / "table.csv", [("yes", "LABEL_0"), ("no", "LABEL_1")] * 20)
    settings |= {"data.train": str(path), "data.label": "label"}
    return "SequenceClassification", override(crossbeam.get_config("bert_classify"), settings)


class TaggedModel:
    """A model in which each float tensor is filled with a distinct multiple of 10.

    Attributes:
        task: transformers' name of the task that it is loaded for.
        source: Its directory.
        setup: The run that loads it.
        tags: The value of each float tensor, by name.
    """

    def __init__(self, family, text, directory, copy_random_model):
        self.task, config = create_task_and_config(family, text, directory)
        self.source = copy_random_model(family, self.task, directory / "source")
        tensors = read_tensors(self.source)
        names = [name for name, tensor in tensors.items() if tensor.dtype == np.float32]
        self.tags = {name: 10.0 * number for number, name in enumerate(names, 1)}
        update_tensors(
            self.source, {name: np.full_like(tensors[name], tag) for name, tag in self.tags.items()}
        )
        self.setup = create_run_setup(config)

    def is_replaced(self, name):
        """Returns whether a tensor is in a head of two classes, where the images have three."""
        return self.task == "ImageClassification" and name.startswith("classifier")

    def load_weights(self):
        # Without its recorded hashes, the run accepts a source that has been edited.
        self.setup.workload.assets.pop("source_digests.json", None)
        return read_weights(self.setup)


@pytest.fixture(scope="module", params=FAMILIES)
def tagged_model(request, tmp_path_factory, text, copy_random_model):
    return TaggedModel(request.param, text, tmp_path_factory.mktemp("tagged"), copy_random_model)


@pytest.mark.slow
def test_every_tensor_is_loaded(tagged_model):
    weights = tagged_model.load_weights()
    # Rounding down removes the offset of 1 that some families add to a norm's scale.
    loaded_tags = {value // 10 * 10 for weight in weights.values() for value in weight.flat}
    unused_names = [name for name, tag in tagged_model.tags.items() if tag not in loaded_tags]
    assert unused_names == list(filter(tagged_model.is_replaced, tagged_model.tags))


@pytest.mark.slow
def test_every_extra_tensor_is_rejected(tagged_model):
    extra_names = set()
    for name in tagged_model.tags:
        if name.endswith(".weight") and not tagged_model.is_replaced(name):
            extra_names.add(name.replace(".weight", ".weight_scale"))
            extra_names.add(name.replace(".weight", ".bias"))
            extra_names.add(name.replace(".0.", ".7.", 1))
    for name in sorted(extra_names - set(read_tensors(tagged_model.source))):
        update_tensors(tagged_model.source, {name: np.ones(1, np.float32)})
        with pytest.raises(InputError, match=name):
            tagged_model.load_weights()
        update_tensors(tagged_model.source, {name: None})


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODER_FAMILIES)
def test_output_table_matches_transformers(tmp_path, text, copy_random_model, family):
    import transformers

    source = copy_random_model(family, "CausalLM", tmp_path / "source")
    output_table = np.random.default_rng(0).standard_normal((256, 16), np.float32)
    update_tensors(source, {OUTPUT_TABLE: output_table})
    expected = transformers.AutoModelForCausalLM.from_pretrained(source).lm_head.weight.detach()
    weights = load_decoder_weights(source, text)
    actual = weights.get("head/embedding", weights["tokens/embedding"])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "decoder"), MLM_DECODER_BY_FAMILY.items())
def test_mlm_decoder_bias_matches_transformers(tmp_path, text, copy_random_model, family, decoder):
    import transformers

    task, config = create_task_and_config(family, text, tmp_path)
    source = copy_random_model(family, task, tmp_path / "source")
    update_tensors(source, {f"{decoder}.bias": np.arange(256, dtype=np.float32)})
    hf_model = transformers.AutoModelForMaskedLM.from_pretrained(source)
    actual = read_weights(create_run_setup(config))["mlm_bias"]
    np.testing.assert_array_equal(actual, hf_model.get_output_embeddings().bias.detach())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "decoder"), MLM_DECODER_BY_FAMILY.items())
def test_untied_mlm_decoder_is_rejected(tmp_path, text, copy_random_model, family, decoder):
    task, config = create_task_and_config(family, text, tmp_path)
    source = copy_random_model(family, task, tmp_path / "source")
    update_tensors(source, {f"{decoder}.weight": np.ones((256, 16), np.float32)})
    with pytest.raises(InputError, match=f"{decoder}.weight differs"):
        read_weights(create_run_setup(config))
