"""A prompt and its response are tokenized as the model's tokenizer would, and generation agrees."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import write_table
from support.tiny_configs import make_finetune_config, resolve_workload
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam.storage import hub

HUB_MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
]
TEXTS = st.lists(
    st.sampled_from([" ", "\n", "Answer", ":", "Par", "is", "the", "é", "日本", "12", "."]),
    min_size=1,
    max_size=6,
).map("".join)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama_checkpoint(tmp_path_factory.mktemp("models") / "llama")


def load_reference_tokenizer(model):
    return tokenizers.Tokenizer.from_file(str(hub.fetch_file(str(model), "tokenizer.json")))


def create_example(workload, prompt, response):
    (example,), _ = workload.create_examples([("", [prompt, response])])
    return example


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in HUB_MODELS)]
)
def test_example_has_tokens_of_concatenated_text(llama, name):
    model = llama if name == "llama" else name
    reference = load_reference_tokenizer(model)
    config = make_finetune_config(
        "", "", data__tokenizer=str(model), data__label="reply", data__seq_len=64
    )
    workload = resolve_workload(config)

    @settings(max_examples=200)
    @given(TEXTS.map(lambda text: "the" + text), TEXTS.map(lambda text: text + "is"))
    def check_example(prompt, response):
        """Asserts that the tokens are the joined text's, with a loss only on the response."""
        example = create_example(workload, prompt, response)
        encoding = reference.encode(prompt + response)
        # Some tokenizers append an EOS token themselves.
        expected_ids = encoding.ids[:-1] if encoding.special_tokens_mask[-1] else encoding.ids
        assert example["tokens"].tolist() == expected_ids
        overlaps_response = [
            end > len(prompt) or start == len(prompt) for start, end in encoding.offsets
        ]
        has_loss = example["targets"][:-1] >= 0
        assert has_loss.tolist() == overlaps_response[1 : len(expected_ids)]

    check_example()


def test_prompt_that_starts_with_bos_gets_no_second_one(llama):
    workload = resolve_workload(make_finetune_config(llama, "", data__label="reply"))
    bos_id = 1
    assert create_example(workload, "<s>the", " fox")["tokens"].tolist().count(bos_id) == 1


def test_generation_continues_prompt_whose_last_token_merged_in_training(llama, tmp_path):
    rows = [("fox Answer: ", "Paris"), ("dog Answer: ", "Rome")]
    table = write_table(tmp_path / "a.csv", rows * 4, "text,reply")
    config = make_finetune_config(llama, table, data__label="reply", steps=80)
    run = crossbeam.train(config, tmp_path / "run")
    space_id = load_reference_tokenizer(llama).token_to_id("▁")
    assert space_id not in run.batch(1)[0]["tokens"][:9].tolist()
    predictions = run.predict([prompt for prompt, _ in rows], temperature=0)
    assert predictions["response"].tolist() == ["Paris", "Rome"]


def test_samples_for_equal_prompts_are_independent_and_reproducible(llama, tmp_path):
    table = write_table(tmp_path / "a.csv", [("the", " fox")], "text,reply")
    run = crossbeam.train(make_finetune_config(llama, table, data__label="reply"), tmp_path / "run")
    samples, repeated_samples, other_seed_samples = (
        run.predict(["the"] * 3, max_tokens=8, seed=seed)["response"].tolist() for seed in (0, 0, 1)
    )
    assert samples == repeated_samples
    assert len({*samples, *other_seed_samples}) == 6
