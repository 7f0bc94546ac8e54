"""Compares chat templates, SFT, LoRA and DPO with transformers, TRL and PEFT."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.datasets import generate_text
from support.processes import run_command
from support.runs import read_metrics
from support.table_files import write_records

import crossbeam
from crossbeam.data.chat.conversations import Conversation
from crossbeam.storage.assets import Assets
from crossbeam.workloads.parts.text_processor import TextProcessor

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_TOKENS = ["<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>"]
TEMPLATES_WITH_TOOLS = ["llama3_1", "llama3_2", "qwen2_5", "qwen3_instruct_2507"]
TEMPLATES_THAT_OMIT_TOOL_CALLS = ["smollm2", "llama3"]
TEMPLATES = [*TEMPLATES_WITH_TOOLS, *TEMPLATES_THAT_OMIT_TOOL_CALLS, "gemma3", "mistral"]
LEARNING_RATES = {"sft": 1e-5, "lora": 3e-4, "dpo": 1e-6}


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_text_conversations():
    single_turn = [create_message("user", "Hi"), create_message("assistant", "Héllo 🙂")]
    two_turns = [
        create_message("system", "Be brief."),
        create_message("user", "1?"),
        create_message("assistant", "One."),
        create_message("user", "2?"),
        create_message("assistant", "Two."),
    ]
    return [Conversation(single_turn), Conversation(two_turns)]


def create_tool_conversation():
    parameters = {"type": "object", "properties": {}}
    function = {"name": "add", "description": "Sums, très vite.", "parameters": parameters}
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "add", "arguments": {"a": 2}},
    }
    messages = [
        create_message("user", "Add."),
        create_message("assistant", "", tool_calls=[call]),
        create_message("tool", "4"),
        create_message("assistant", "It is 4."),
    ]
    return Conversation(messages, [{"type": "function", "function": function}])


def save_tokenizer(directory, template_name):
    """Saves and returns SmolLM2's tokenizer, with the special tokens of every template."""
    import transformers

    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    hf_tokenizer.add_tokens(END_TOKENS, special_tokens=True)
    if template_name.startswith("llama"):
        # Llama's prompts end with this, which its tokenizer never merges with what follows.
        hf_tokenizer.add_tokens(["\n\n"])
    hf_tokenizer.save_pretrained(directory)
    return hf_tokenizer


def get_template_paths(template_name):
    """Returns TRL's copy of a model's template, and its variant that marks assistant turns."""
    import trl

    directory = Path(trl.__file__).parent / "chat_templates"
    return directory / f"{template_name}.jinja", directory / f"{template_name}_training.jinja"


def encode_conversations(conversations, tokenizer_directory, template_path):
    config = crossbeam.Config()
    config.data.tokenizer = str(tokenizer_directory)
    config.data.chat_template = str(template_path)
    template = TextProcessor(config, Assets()).template
    return template.encode_conversations([("row", conversation) for conversation in conversations])


@pytest.mark.parametrize("template_name", TEMPLATES)
def test_tokens_and_targets_match_transformers(tmp_path, template_name):
    hf_tokenizer = save_tokenizer(tmp_path, template_name)
    conversations = create_text_conversations()
    if template_name in TEMPLATES_WITH_TOOLS:
        conversations.append(create_tool_conversation())
    plain_path, marked_path = get_template_paths(template_name)
    for template_path in plain_path, marked_path:
        encoded = encode_conversations(conversations, tmp_path, template_path)
        for conversation, ((tokens, is_target),) in zip(conversations, encoded, strict=True):
            args = (conversation.messages, conversation.tools)
            expected = hf_tokenizer.apply_chat_template(
                *args, chat_template=template_path.read_text()
            )
            assert tokens.tolist() == expected.input_ids
            marked = hf_tokenizer.apply_chat_template(
                *args, chat_template=marked_path.read_text(), return_assistant_tokens_mask=True
            )
            expected_targets = np.array(marked.input_ids)[np.array(marked.assistant_masks) > 0]
            assert hf_tokenizer.decode(tokens[is_target]) == hf_tokenizer.decode(expected_targets)


@pytest.mark.parametrize("template_name", TEMPLATES_THAT_OMIT_TOOL_CALLS)
def test_template_that_omits_tool_calls_is_rejected(tmp_path, template_name):
    save_tokenizer(tmp_path, template_name)
    for template_path in get_template_paths(template_name):
        with pytest.raises(crossbeam.InputError, match="doesn't render the tool_calls"):
            encode_conversations([create_tool_conversation()], tmp_path, template_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model directory with SmolLM2's tokenizer and its first two layers."""
    import torch
    import transformers

    directory = tmp_path_factory.mktemp("source")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM, num_hidden_layers=2, dtype=torch.float32
    )
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(directory)
    yield directory
    shutil.rmtree(directory)


def create_training_records(method):
    records = []
    for index in range(3):
        question = generate_text(9 + index, index)
        prompt = [create_message("system", "Hm."), create_message("user", question)]
        chosen = [create_message("assistant", generate_text(14 + 4 * index, 7 + index))]
        rejected = [create_message("assistant", generate_text(14 + 4 * index, 20 + index))]
        if method == "dpo":
            records.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        else:
            records.append({"messages": prompt + chosen})
    return records


def build_train_args(method, source, data_path, workdir):
    """Returns a command whose every step takes all three records, however they are packed."""
    settings = {
        "init_from": source,
        "data.train": data_path,
        "data.holdout": 0,
        "data.seq_len": 96,
        "batch_size": 3 if method == "dpo" else 1,
        "log_every": 1,
        "optimizer.lr": LEARNING_RATES[method],
        "optimizer.warmup": 0,
        "model.lora_rank": 4 if method == "lora" else 0,
    }
    recipe = "lm_dpo" if method == "dpo" else "lm_finetune"
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    return ["train", f"--config={recipe}", f"--workdir={workdir}", *flags]


def train_with_trl(method, model, records, output_directory):
    """Trains `model` for 20 steps, and returns the losses."""
    import datasets
    import trl

    options = {
        "output_dir": output_directory,
        "max_steps": 20,
        "learning_rate": LEARNING_RATES[method],
        "logging_steps": 1,
        "per_device_train_batch_size": 3,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    dataset = datasets.Dataset.from_list(records)
    if method == "dpo":
        args = trl.DPOConfig(**options, precompute_ref_log_probs=True)
        trainer = trl.DPOTrainer(model, args=args, train_dataset=dataset)
    else:
        args = trl.SFTConfig(**options, assistant_only_loss=True)
        trainer = trl.SFTTrainer(model, args=args, train_dataset=dataset)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.usefixtures("default_xla_flags")
@pytest.mark.parametrize("method", LEARNING_RATES)
def test_twenty_steps_match_trl_losses(tmp_path, source, method):
    import peft
    import transformers

    records = create_training_records(method)
    workdir = tmp_path / "run"
    data_path = write_records(tmp_path / "t.jsonl", records)
    train_args = build_train_args(method, source, data_path, workdir)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    # This model pads with its end-of-turn token, whose embedding PyTorch would then not train.
    model.get_input_embeddings().padding_idx = None
    if method == "lora":  # Both trainers start from the same random adapters.
        run_command(*train_args, "--config.steps=0")
        run_command("export", f"--workdir={workdir}", "--format=peft", f"--out={tmp_path}/peft")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "peft", is_trainable=True)
    run_command(*train_args, "--config.steps=20", "--allow_change=steps")
    actual = [row["train/loss"] for row in read_metrics(workdir)]
    shutil.rmtree(workdir)

    expected = train_with_trl(method, model, records, tmp_path / "trl")
    print(method, np.abs(np.subtract(actual, expected)).max())
    assert actual[-1] < actual[0] - 0.05
    np.testing.assert_allclose(actual, expected, atol=1e-3)
