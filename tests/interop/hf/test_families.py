"""Small random models of each family, with every option, compared with transformers and PEFT."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support.datasets import write_table
from support.tiny_configs import make_finetune_config, make_tiny_config

import crossbeam
from crossbeam.generation.decode_loop import Generator, Prompt, SamplingOptions
from crossbeam.interop.hf import safetensors_export
from crossbeam.interop.hf.config_conversion import from_hf_config

pytestmark = pytest.mark.slow

MINIMAL_KEYS = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
COMMON_KEYS = MINIMAL_KEYS | {"max_position_embeddings": 64, "rms_norm_eps": 1e-3}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}
QWEN_WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
DECODER_KEYS = {
    "llama": {
        "head_dim": 8,
        "rope_parameters": LLAMA3_ROPE,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"head_dim": 8, "sliding_window": 4},
    "qwen2": QWEN_WINDOWS | {"tie_word_embeddings": True, "rope_parameters": LINEAR_ROPE},
    "qwen3": QWEN_WINDOWS | {"head_dim": 8, "attention_bias": True},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 4,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 5,
        "final_logit_softcapping": 3.0,
        "attention_bias": True,
        "rope_parameters": {
            "full_attention": LINEAR_ROPE,
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "use_sliding_window": True,
        "sliding_window": 4,
    },
}
LORA_TASKS = {
    "distilbert": "SequenceClassification",
    "xlm-roberta": "SequenceClassification",
    "gpt2": "CausalLM",
    "qwen3": "CausalLM",
}
TOKENS = np.random.default_rng(0).integers(3, 256, (2, 20))


def create_hf_config(family, keys):
    import transformers

    # transformers modifies nested dicts, and config.json has only string keys.
    return transformers.AutoConfig.for_model(family, **json.loads(json.dumps(keys)))


def save_random_model(directory, family, keys, task="CausalLM"):
    """Saves a model in several shards, with noise in every parameter, and returns it."""
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, f"AutoModelFor{task}")
    hf_model = model_class.from_config(create_hf_config(family, keys)).eval()
    for parameter in hf_model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    hf_model.save_pretrained(directory, max_shard_size="20KB")
    return hf_model


def compute_hf_logits(hf_model):
    import torch

    return hf_model(torch.tensor(TOKENS)).logits.detach().numpy()


def compute_run_logits(run):
    inputs = {"input_ids": TOKENS, "attention_mask": TOKENS, "token_type_ids": 0 * TOKENS}
    return run._setup.compiler.jit(run.workload.serve)(run.model, inputs)


def export_and_load(run, directory, task="CausalLM"):
    """Returns transformers' model for an export, which must have no missing or extra tensor."""
    import transformers

    run.export("hf", directory)
    model_class = getattr(transformers, f"AutoModelFor{task}")
    hf_model, loading_info = model_class.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    return hf_model


@pytest.fixture(scope="module", params=DECODER_KEYS)
def decoder_and_run(request, tmp_path_factory, text):
    """A random decoder of transformers, and a sharded run that has imported it."""
    family = request.param
    directory = tmp_path_factory.mktemp(family)
    hf_model = save_random_model(directory / "source", family, COMMON_KEYS | DECODER_KEYS[family])
    config = make_finetune_config(directory / "source", text, mesh__fsdp=2, mesh__tensor=2)
    return hf_model, crossbeam.train(config, directory / "run")


def test_imported_decoder_matches_transformers_logits(decoder_and_run):
    hf_model, run = decoder_and_run
    np.testing.assert_allclose(compute_run_logits(run), compute_hf_logits(hf_model), atol=1e-4)


def test_sharded_export_of_decoder_matches_original(decoder_and_run, tmp_path, monkeypatch):
    hf_model, run = decoder_and_run
    monkeypatch.setattr(safetensors_export, "MAX_SHARD_BYTES", 20_000)
    actual = compute_hf_logits(export_and_load(run, tmp_path / "hf"))
    np.testing.assert_allclose(actual, compute_hf_logits(hf_model), atol=1e-4)
    assert len(list(tmp_path.glob("hf/*.safetensors"))) > 1


def test_imported_decoder_matches_transformers_greedy_tokens(decoder_and_run):
    import torch

    hf_model, run = decoder_and_run
    prompt = TOKENS[0, :7].tolist()
    expected = hf_model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    actual = Generator(run.model)([Prompt(prompt, 12)], SamplingOptions(256, temperature=0))
    assert actual == expected[:, len(prompt) :].tolist()


@pytest.mark.parametrize("family", DECODER_KEYS)
@pytest.mark.parametrize(
    "rope_keys",
    [{}, {"rope_theta": 70.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}],
    ids=["omitted", "transformers_4"],
)
def test_omitted_and_legacy_keys_match_transformers_defaults(family, rope_keys):
    keys = MINIMAL_KEYS | rope_keys
    expected = from_hf_config(create_hf_config(family, keys).to_dict(), "source")
    assert from_hf_config(keys | {"model_type": family}, "source") == expected


@pytest.mark.parametrize(
    "changes",
    [{"model__experts": 4}, {"model__window": 5}, {"model__qk_norm": True, "model__qk_gain": True}],
    ids=str,
)
def test_model_from_scratch_exports_as_family_with_its_settings(tmp_path, text, changes):
    config = make_tiny_config(text, steps=2, data__seq_len=32, model__gated=True, **changes)
    run = crossbeam.train(config, tmp_path / "run")
    actual = compute_hf_logits(export_and_load(run, tmp_path / "hf"))
    np.testing.assert_allclose(actual, compute_run_logits(run), atol=1e-4)


class LoraRuns(NamedTuple):
    task: str
    source: Path
    base_logits: np.ndarray
    initial_run: crossbeam.Run
    trained_run: crossbeam.Run


def make_lora_config(source, task, text):
    if task == "CausalLM":
        return make_finetune_config(source, text, model__lora_rank=2)
    config = crossbeam.get_config("bert_classify")
    config.init_from = str(source)
    config.steps = 0
    config.model.lora_rank = 2
    config.data.train = write_table(source.parent / "t.csv", [("yes", "good"), ("no", "bad")] * 4)
    config.data.label = "label"
    config.data.seq_len = 32
    config.data.holdout = 0
    config.optimizer.lr = 0.02
    return config


@pytest.fixture(scope="module", params=LORA_TASKS)
def lora_runs(request, tmp_path_factory, text):
    """LoRA runs of 0 and of 3 steps on a random model."""
    family = request.param
    task = LORA_TASKS[family]
    directory = tmp_path_factory.mktemp(family)
    source = directory / "source"
    keys = COMMON_KEYS | {"pad_token_id": 1, "id2label": {0: "bad", 1: "good"}}
    base_logits = compute_hf_logits(save_random_model(source, family, keys, task))
    config = make_lora_config(source, task, text)
    initial_run = crossbeam.train(config, directory / "initial")
    config.steps = 3
    trained_run = crossbeam.train(config, directory / "trained")
    assert np.abs(compute_run_logits(trained_run) - base_logits).max() > 0.01
    return LoraRuns(task, source, base_logits, initial_run, trained_run)


def test_untrained_lora_matches_base_model(lora_runs):
    actual = compute_run_logits(lora_runs.initial_run)
    np.testing.assert_allclose(actual, lora_runs.base_logits, atol=1e-4)


def test_merged_lora_export_matches_run(lora_runs, tmp_path):
    run = lora_runs.trained_run
    actual = compute_hf_logits(export_and_load(run, tmp_path / "hf", lora_runs.task))
    np.testing.assert_allclose(actual, compute_run_logits(run), atol=1e-4)


def test_peft_adapter_export_matches_run(lora_runs, tmp_path):
    import peft
    import transformers

    run = lora_runs.trained_run
    run.export("peft", tmp_path / "peft")
    model_class = getattr(transformers, f"AutoModelFor{lora_runs.task}")
    base_model = model_class.from_pretrained(lora_runs.source)
    adapted_model = peft.PeftModel.from_pretrained(base_model, tmp_path / "peft")
    np.testing.assert_allclose(compute_hf_logits(adapted_model), compute_run_logits(run), atol=1e-4)
