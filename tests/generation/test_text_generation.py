"""Stop strings, and the defaults that a pretrained model's generation config supplies."""

import json

import pytest
import tokenizers
from support.tiny_configs import make_finetune_config
from support.tiny_models import write_llama_checkpoint
from support.trained_runs import create_bigram_run

import crossbeam
from crossbeam.generation.decode_loop import Generator

SAMPLING_FIELDS = {"temperature": 0.3, "top_k": 5, "top_p": 0.7}


@pytest.fixture(scope="module")
def bigram_run(tmp_path_factory):
    return create_bigram_run(tmp_path_factory)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|end|>", "12"), ("2<|end|>", "1"), ("<|end|>3", "12"), ("3</s>", "12<|end|>")],
)
def test_stop_string_may_contain_a_special_token(bigram_run, stop, expected):
    pieces = []
    assert bigram_run.predict("1", stop=stop, max_tokens=8, stream=pieces.append) == expected
    assert "".join(pieces) == expected


def test_response_keeps_special_tokens_other_than_eos(bigram_run):
    assert bigram_run.predict("1", max_tokens=8) == "12<|end|>3"


@pytest.fixture(scope="module")
def random_run(tmp_path_factory, text):
    """A run that only imports a model with random weights."""
    directory = tmp_path_factory.mktemp("random")
    source = write_llama_checkpoint(directory / "source")
    return crossbeam.train(make_finetune_config(source, text), directory / "run")


@pytest.fixture
def predict(random_run, monkeypatch):
    """A function that predicts as if the model's generation config had the given fields."""
    assets = random_run.workload.assets

    def predict_with_fields(fields, prompt="the", **options):
        metadata = assets.read_json("model.json") | {"generation": fields}
        monkeypatch.setitem(assets, "model.json", json.dumps(metadata).encode())
        return random_run.predict(prompt, **options)

    return predict_with_fields


def test_generation_config_supplies_the_sampling_defaults(predict):
    expected = predict({}, max_tokens=12, **SAMPLING_FIELDS)
    greedy_response = predict({}, max_tokens=12, temperature=0)
    default_response = predict({}, max_tokens=12)
    assert len({expected, greedy_response, default_response}) == 3
    assert predict(SAMPLING_FIELDS | {"do_sample": True, "max_new_tokens": 12}) == expected


def test_explicit_option_overrides_the_generation_config(predict):
    fields = SAMPLING_FIELDS | {"do_sample": True, "max_new_tokens": 12}
    assert predict(fields, temperature=0) == predict({}, max_tokens=12, temperature=0)


def test_generation_config_can_be_disabled(predict):
    fields = SAMPLING_FIELDS | {"do_sample": True, "max_new_tokens": 12}
    assert predict(fields, max_tokens=12, generation_config=False) == predict({}, max_tokens=12)


@pytest.mark.parametrize(
    "fields", [{"do_sample": False}, {"do_sample": True, "min_p": 1.0}], ids=str
)
def test_generation_config_can_select_greedy_decoding(predict, fields):
    assert predict(fields, max_tokens=12) == predict({}, max_tokens=12, temperature=0)


def test_seed_overrides_a_greedy_generation_config(predict):
    expected = predict({}, max_tokens=12, seed=1)
    assert predict({"do_sample": False}, max_tokens=12, seed=1) == expected


@pytest.mark.parametrize("field", ["max_new_tokens", "max_length"])
def test_generation_config_does_not_increase_the_default_max_tokens(predict, monkeypatch, field):
    requests = []

    def record_requests(self, prompts, sampling):
        requests.extend(prompts)
        return [[] for _ in prompts]

    monkeypatch.setattr(Generator, "__call__", record_requests)
    predict({field: 4096})
    assert [request.max_tokens for request in requests] == [200]


@pytest.mark.parametrize(("name", "value"), [("num_beams", 4), ("typical_p", 0.5)])
def test_unimplemented_generation_field_is_rejected(predict, name, value):
    with pytest.raises(crossbeam.InputError, match=name):
        predict({name: value}, max_tokens=12)


@pytest.mark.slow
def test_generation_fields_match_transformers(random_run, predict):
    import torch
    import transformers

    source = random_run.config.init_from
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json")
    model.resize_token_embeddings(tokenizer.get_vocab_size())  # Higher IDs only pad the table.
    prompt_ids = tokenizer.encode("the fox").ids

    def generate_with_transformers(fields):
        config = transformers.GenerationConfig(**fields)
        tokens = model.generate(torch.tensor([prompt_ids]), generation_config=config)[0].tolist()
        return tokens[:-1] if tokens[-1] in fields["eos_token_id"] else tokens

    base_fields = {"do_sample": False, "max_length": 24, "eos_token_id": [2]}
    base_ids = generate_with_transformers(base_fields)
    first_id, second_id, third_id = base_ids[len(prompt_ids) :][:3]
    for changes in [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": [second_id]},
        {"begin_suppress_tokens": [first_id]},
        {"bad_words_ids": [[second_id, third_id]]},
        {"max_new_tokens": 5},
        {"eos_token_id": [2, second_id], "min_new_tokens": 4},
        {"eos_token_id": [2, second_id], "min_length": len(prompt_ids) + 4},
    ]:
        expected_ids = generate_with_transformers(base_fields | changes)
        assert expected_ids != base_ids, changes
        expected = tokenizer.decode(expected_ids[1:], skip_special_tokens=False)
        assert predict(base_fields | changes, "the fox") == expected, changes
