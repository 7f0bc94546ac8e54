"""The default `data.seq_len` of post-training fits every row of the data."""

import pytest
from support.chat import get_decoder, make_assistant, make_user, read_turns, write_rows
from support.tiny_configs import resolve_workload
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam import InputError

with_each_row_format = pytest.mark.parametrize(
    ("recipe", "make_row", "label"),
    [
        ("lm_finetune", lambda text: {"messages": [make_user(text), make_assistant("Rome")]}, ""),
        ("lm_finetune", lambda text: {"text": text, "label": "Rome"}, "label"),
        ("lm_dpo", lambda text: {"prompt": text, "chosen": "Rome", "rejected": "a"}, ""),
    ],
    ids=["chat", "response", "dpo"],
)


@pytest.fixture(scope="module")
def long_context_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "llama"
    write_llama_checkpoint(directory, max_position_embeddings=2**15)
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    (directory / "chat_template.jinja").write_text(template)
    return directory


def make_recipe_config(recipe, model, rows_file, label=""):
    """Returns the recipe's config, in which `data.seq_len` is not set."""
    config = crossbeam.get_config(recipe)
    config.init_from = str(model)
    config.data.holdout = 0
    config.data.label = label
    config.data.train = str(rows_file)
    return config


@with_each_row_format
def test_default_seq_len_truncates_no_row(tmp_path, long_context_model, recipe, make_row, label):
    prompt = "Paris " + "7" * 3000
    rows_file = write_rows(tmp_path / "a.jsonl", [make_row(prompt)])
    config = make_recipe_config(recipe, long_context_model, rows_file, label)
    turns = read_turns(resolve_workload(config))
    assert turns
    assert all(prompt in context for context, _ in turns)


@with_each_row_format
def test_row_beyond_largest_default_seq_len_is_rejected(
    tmp_path, long_context_model, recipe, make_row, label
):
    rows_file = write_rows(tmp_path / "b.jsonl", [make_row("7" * 9000)])
    with pytest.raises(InputError, match=r"b\.jsonl line 1 needs data\.seq_len=90\d\d"):
        resolve_workload(make_recipe_config(recipe, long_context_model, rows_file, label))


def test_examples_of_one_conversation_are_packed_into_one_row(tmp_path):
    model = write_llama_checkpoint(tmp_path / "model", max_position_embeddings=1024)
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}"
        "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    )
    rows = [
        {
            "messages": [
                make_user(digit * 200),
                make_assistant("Paris"),
                make_user("city"),
                make_assistant("Rome"),
            ]
        }
        for digit in "78"
    ]
    rows_file = write_rows(tmp_path / "rows.jsonl", rows)
    workload = resolve_workload(make_recipe_config("lm_finetune", model, rows_file))
    (examples,) = workload.mixture()
    for row in examples[0], examples[1]:
        targets = row["targets"][row["targets"] >= 0].tolist()
        assert get_decoder(workload)(targets) == "Paris</s>Rome</s>"
