"""DPO, GRPO and response fine-tuning on conversations, and after a run on conversations."""

import numpy as np
import pytest
from flax import nnx
from support.chat import (
    DPO_SETTINGS,
    create_workload,
    get_decoder,
    make_assistant,
    make_user,
    read_turns,
    write_rows,
)
from support.tiny_configs import make_tiny_config

import crossbeam


def compute_reward(completion, row):
    return len(completion)


GRPO_SETTINGS = {
    "workload": "lm_grpo",
    "data__text": "prompt",
    "grpo__reward": compute_reward,
    "grpo__max_tokens": 2,
}


def read_prompts(workload):
    (source,) = workload.mixture()
    rows = (source[index]["tokens"] for index in range(len(source)))
    return [get_decoder(workload)(tokens[tokens >= 0].tolist()) for tokens in rows]


def test_grpo_prompt_omits_ignored_column(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "documents": ["b"], "weight": 3}])
    workload = create_workload(path, data__ignored_columns="documents", **GRPO_SETTINGS)
    assert read_prompts(workload) == ["a"]


def test_grpo_prompt_includes_context_columns(tmp_path):
    rows = [
        {"prompt": [make_user("a")], "documents": [{"text": "b"}]},
        {"prompt": "c", "system": "d"},
    ]
    workload = create_workload(write_rows(tmp_path / "rows.jsonl", rows), **GRPO_SETTINGS)
    assert read_prompts(workload) == [
        'Documents:\n[{"text": "b"}]\n\nUser:\na\n\nAssistant:\n',
        "System:\nd\n\nUser:\nc\n\nAssistant:\n",
    ]


@pytest.mark.parametrize("settings", [DPO_SETTINGS, GRPO_SETTINGS], ids=["dpo", "grpo"])
def test_dpo_and_grpo_train_without_dropout(tmp_path, settings):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    changes = {"model__dropout": 0.5, "model__init": "gpt2", "data__seq_len": 8}
    workload = create_workload(path, **settings | changes)
    tokens = np.arange(1, 9, dtype=np.int32)[None]
    batch = {"tokens": tokens, "targets": tokens + 1, "documents": tokens // 5}
    batch |= {"label": np.zeros((1, 2))}
    if settings is GRPO_SETTINGS:
        batch = {"tokens": tokens.reshape(1, 2, 4), "targets": tokens.reshape(1, 2, 4)}
        batch |= dict.fromkeys(["rewards", "advantages"], np.array([[1.0, -0.5]]))

    @nnx.jit
    def compute_losses():
        model = workload.model(nnx.Rngs(0))
        training_loss = workload.loss(model, batch)["loss"]
        model.eval()
        return training_loss, workload.loss(model, batch)["loss"]

    np.testing.assert_allclose(*map(np.hstack, compute_losses()), rtol=1e-6)


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    path = write_rows(
        directory / "rows.jsonl", [{"messages": [make_user("a"), make_assistant("b")]}]
    )
    config = make_tiny_config(path, steps=0, data__seq_len=64, data__holdout=0)
    return crossbeam.train(config, directory / "run")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [(DPO_SETTINGS, ["x\0\n\n", "y\0\n\n"]), ({"data__text": "prompt,chosen"}, ["x\0\n\n"])],
    ids=["dpo", "response"],
)
def test_plain_text_is_rendered_as_chat_after_chat_run(tmp_path, chat_run, settings, expected):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "x", "rejected": "y"}])
    workload = create_workload(path, init_from=str(chat_run.workdir), **settings)
    assert workload.text_processor.is_chat
    assert read_turns(workload) == [("User:\na\n\nAssistant:\n", target) for target in expected]


def test_grpo_does_not_rerender_prompt_after_chat_run(tmp_path, chat_run):
    rows = [{"prompt": "a"}, {"prompt": "User:\nb\n\nAssistant:\n"}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    workload = create_workload(path, init_from=str(chat_run.workdir), **GRPO_SETTINGS)
    assert read_prompts(workload) == [f"User:\n{text}\n\nAssistant:\n" for text in "ab"]
