"""Under LoRA, the rows of added tokens that the base model never trained are trained too."""

import json
import logging

import numpy as np
import pytest
import tokenizers
from support.model_files import (
    INPUT_TABLE,
    OUTPUT_TABLE,
    create_run_setup,
    read_tensors,
    update_json,
    update_tensors,
)
from support.post_training import make_messages, write_conversations
from support.tiny_configs import make_finetune_config, make_tiny_config
from support.tiny_models import write_llama_checkpoint

import crossbeam

END_ID = 3  # "<|end|>", with which the responses end.
WIDTH = 16
NOISE = np.random.default_rng(0).normal(0, 0.01, (3, WIDTH))


def write_pair(directory, response=" fox"):
    """Writes a table with one prompt, "the", and its `response`."""
    path = directory / "pairs.jsonl"
    path.write_text(json.dumps({"text": "the", "reply": response}) + "\n")
    return path


def write_base_model(directory, get_rows=lambda table, token_ids: 0, is_tied=False):
    """Writes a model with two reserved tokens. `get_rows` returns their rows and `END_ID`'s."""
    source = write_llama_checkpoint(
        directory / "source", eos="<|end|>", tie_word_embeddings=is_tied
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens(["<tool>", "<unused>"])
    tokenizer.save(str(source / "tokenizer.json"))
    token_ids = [END_ID, tokenizer.token_to_id("<tool>"), tokenizer.token_to_id("<unused>")]
    tables = {name: 8 * read_tensors(source)[name] for name in (INPUT_TABLE, OUTPUT_TABLE)}
    for table in tables.values():
        table[token_ids] = get_rows(table, token_ids)
    if is_tied:
        tables[OUTPUT_TABLE] = None
    update_tensors(source, tables)
    return source


def make_lora_config(source, data_path, **changes):
    settings = {"model__lora_rank": 4, "data__label": "reply", "data__seq_len": 8, "batch_size": 8}
    return make_finetune_config(source, data_path, **settings | changes)


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def lora_run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("untrained")
    source = write_base_model(directory, is_tied=request.param)
    config = make_lora_config(source, write_pair(directory), steps=60)
    return crossbeam.train(config, directory / "run")


def test_model_learns_to_generate_the_end_token(lora_run):
    assert lora_run.predict("the", temperature=0, max_tokens=6) == " fox"


def test_export_changes_only_the_rows_in_the_data(lora_run, tmp_path):
    lora_run.export("hf", tmp_path / "hf")
    base_tensors = read_tensors(lora_run.workdir.parent / "source")
    name = OUTPUT_TABLE if OUTPUT_TABLE in base_tensors else INPUT_TABLE
    is_changed = (read_tensors(tmp_path / "hf")[name] != base_tensors[name]).any(1)
    assert np.flatnonzero(is_changed).tolist() == [END_ID]


def test_embedding_tables_stay_in_the_frozen_base(lora_run):
    table_paths = {"tokens/embedding", "head/embedding"} & set(lora_run.weights)
    assert table_paths <= set(lora_run._setup.model_spec.lora_base_paths)


def test_child_run_keeps_the_trained_rows_and_adds_its_own(lora_run, tmp_path):
    config = make_lora_config(lora_run.workdir, write_pair(tmp_path, " fox<tool>"))
    child_run = crossbeam.train(config, tmp_path / "run")
    np.testing.assert_array_equal(child_run.model.head_VxW, lora_run.model.head_VxW)
    token_groups = child_run.workload.assets.read_json("token_rows.json")
    assert [len(group) for group in token_groups] == [1, 1]


@pytest.mark.slow
def test_hf_and_peft_exports_give_the_same_logits(lora_run, tmp_path):
    import peft
    import torch
    import transformers

    token_ids = np.array([[1, 40, 3, 41, 42, 3, 7, 9]])
    serve = lora_run._setup.compiler.jit(lora_run.workload.serve)
    expected = serve(lora_run.model, {"input_ids": token_ids})
    assert np.abs(expected[..., END_ID]).min() > 0
    lora_run.export("hf", tmp_path / "hf")
    lora_run.export("peft", tmp_path / "peft")
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    base_model = load_model(lora_run.config.init_from)
    peft_model = peft.PeftModel.from_pretrained(base_model, tmp_path / "peft")
    for model in load_model(tmp_path / "hf"), peft_model:
        actual = model(torch.tensor(token_ids)).logits.detach()
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_token_scan_reuses_the_training_examples(tmp_path, caplog):
    config = make_lora_config(write_base_model(tmp_path), write_pair(tmp_path))
    with caplog.at_level(logging.INFO, "crossbeam"):
        create_run_setup(config).workload.mixture()
    assert "LoRA also trains" in caplog.text
    assert caplog.text.count("The training rows hold") == 1


def test_adapter_export_is_rejected_if_peft_would_tie_the_rows(tmp_path):
    source = write_base_model(tmp_path)
    update_json(source / "config.json", tie_word_embeddings=True)
    setup = create_run_setup(make_lora_config(source, write_pair(tmp_path)))
    hf_writer = setup.workload.get_exporter().hf_writer
    with pytest.raises(crossbeam.InputError, match="export as hf"):
        hf_writer.write_adapter(setup.model_spec.weight_specs, tmp_path / "peft")


@pytest.mark.parametrize(
    ("get_rows", "expected_row_count"),
    [
        pytest.param(lambda table, _: NOISE, 2, id="almost zero"),
        pytest.param(lambda table, _: table[END_ID] + NOISE, 2, id="almost identical"),
        pytest.param(lambda table, _: table.mean(0) + 9 * NOISE, 2, id="near the mean"),
        pytest.param(lambda table, _: table[[50, 60, 70]], 2, id="copies"),
        pytest.param(lambda table, token_ids: table[token_ids], 0, id="ordinary"),
    ],
)
def test_only_clearly_untrained_rows_are_trainable(tmp_path, get_rows, expected_row_count):
    config = make_lora_config(write_base_model(tmp_path, get_rows), write_pair(tmp_path, "<tool>"))
    model_spec = create_run_setup(config).model_spec
    row_paths = [path for path in model_spec.trainable_paths if not path.startswith("stack/")]
    parameter_count = sum(model_spec.weight_specs[path].size for path in row_paths)
    assert parameter_count == 2 * expected_row_count * WIDTH  # In the input and output tables.


@pytest.mark.slow
def test_published_chat_model_needs_no_trained_rows(tmp_path):
    path = write_conversations(tmp_path / "chats.jsonl", [make_messages("ping", "pong")])
    model_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    setup = create_run_setup(
        make_finetune_config(model_name, path, model__lora_rank=2, data__seq_len=64)
    )
    assert all(path.startswith("stack/") for path in setup.model_spec.trainable_paths)
    # The tokenizer also reserves tokens such as <gh_stars>, which this conversation lacks.
    assert 5 in setup.workload.assets.read_json("model.json")["untrained_tokens"]


def test_pretraining_on_plain_text_leaves_other_added_tokens_untrained(tmp_path, text):
    tokenizer_directory = write_llama_checkpoint(tmp_path / "llama")
    parent_config = make_tiny_config(text, data__tokenizer=str(tokenizer_directory), steps=0)
    parent_run = crossbeam.train(parent_config, tmp_path / "run")
    setup = create_run_setup(make_lora_config(parent_run.workdir, write_pair(tmp_path, "<|end|>")))
    assert setup.workload.assets.read_json("token_rows.json") == [[END_ID]]
