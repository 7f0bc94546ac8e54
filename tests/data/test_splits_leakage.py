"""Duplicates stay on one side of a split, and a run's holdout is fixed once it has trained."""

import json
import shutil

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import write_table
from support.tagged_data import create_config, describe_examples, load_split, make_document
from support.tiny_configs import (
    make_classifier_config,
    make_image_config,
    make_tiny_config,
    make_volume_config,
    resolve_workload,
)

import crossbeam
from crossbeam import InputError, cli

ROWS = [(f"row {index}", "yes" if index * index % 7 < 3 else "no") for index in range(100)]
# The document numbers of one or two sources. The range is small, so that duplicates are common.
SOURCES = st.lists(st.lists(st.integers(0, 25), min_size=8, max_size=40), min_size=1, max_size=2)


def load_sides(config):
    """Returns the readable form of every training example, and of every evaluation example."""
    return describe_examples(resolve_workload(config))


@pytest.fixture
def table_run(tmp_path):
    """A classifier that has trained on `ROWS`, which are in rows.csv."""
    table = write_table(tmp_path / "rows.csv", ROWS)
    config = make_classifier_config(table, steps=2, optimizer__schedule="constant")
    return crossbeam.train(config, tmp_path / "run")


def test_evaluate_accepts_same_rows_with_another_delimiter(table_run, tmp_path):
    expected = table_run.evaluate()
    (tmp_path / "rows.csv").write_text("text;label\n" + "\n".join(map(";".join, ROWS)))
    assert crossbeam.load(table_run.workdir).evaluate() == expected


def test_eval_command_rejects_holdout_of_changed_file(table_run, tmp_path):
    write_table(tmp_path / "rows.csv", ROWS[7:])
    with pytest.raises(InputError, match="rows.csv changed"):
        cli.run_command(["eval", f"--workdir={table_run.workdir}"])


def test_eval_command_rejects_larger_holdout(table_run):
    with pytest.raises(InputError, match="data.holdout"):
        cli.run_command(["eval", f"--workdir={table_run.workdir}", "--config.data.holdout=0.5"])


def test_resume_rejects_larger_holdout(table_run):
    table_run.config.data.holdout = 0.5
    with pytest.raises(InputError, match="has trained on"):
        crossbeam.train(table_run.config, table_run.workdir, allow_change="data.train")


def test_same_rows_are_held_out_after_allowed_data_change(table_run, tmp_path):
    expected = set(table_run.per_example()["example"])
    write_table(tmp_path / "rows.csv", [("new", "no"), *ROWS])
    config = crossbeam.get_config(table_run.config)
    config.steps = 3
    resumed_run = crossbeam.train(config, table_run.workdir, allow_change="data.train")
    assert set(resumed_run.per_example()["example"]) == expected


def write_numbered_rows(path, numbers):
    rows = [
        {"text": f"<{number}>", "label": "ab"[index % 2]} for index, number in enumerate(numbers)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def find_complete_documents(sources):
    """Returns the documents of the form `<number>` that a split has not divided."""
    texts = [text for source in sources for text in bytes(source.tokens[:]).decode().split("\0")]
    return {text for text in texts if text.startswith("<") and text.endswith(">")}


@settings(max_examples=30)
@given(SOURCES, st.sampled_from([0.05, 0.3]), st.booleans(), st.booleans())
def test_no_row_or_document_is_on_both_sides(
    tmp_path_factory, random_sources, holdout, has_eval_set, is_table
):
    directory = tmp_path_factory.mktemp("duplicates")
    sources = []
    for index, numbers in enumerate(random_sources):
        # Three unique documents are at one end of the source or the other.
        source = [*numbers, 100 + index, 200 + index, 300 + index]
        sources.append(source[::-1] if numbers[0] % 2 else source)
    train = ",".join(
        write_numbered_rows(directory / f"{index}.jsonl", source)
        for index, source in enumerate(sources)
    )
    changes = {"data__weights": (1,) * len(sources)}
    if has_eval_set:
        changes["data__eval"] = write_numbered_rows(directory / "dev.jsonl", sources[0][3:8])
    else:
        changes["data__holdout"] = holdout
    if is_table:
        trained, scored = map(set, load_sides(make_classifier_config(train, **changes)))
    else:
        workload = resolve_workload(make_tiny_config(train, data__seq_len=2, **changes))
        eval_source = workload.eval_data()
        eval_parts = getattr(eval_source, "parts", [eval_source]) if eval_source else []
        trained = find_complete_documents(workload.mixture())
        scored = find_complete_documents(eval_parts)
    assert trained
    assert not trained & scored


def test_duplicate_images_are_on_same_side(tmp_path):
    config = make_image_config("resnet", tmp_path, data__holdout=0.4)
    for file in list(tmp_path.glob("images/*/?.png")):
        shutil.copy(file, file.with_name(f"copy{file.name}"))
    trained, scored = ({file.replace("copy", "") for file in side} for side in load_sides(config))
    assert scored
    assert not trained & scored


def test_duplicate_volumes_are_on_same_side(tmp_path):
    config = make_volume_config(tmp_path)
    for file in list(tmp_path.glob("volumes/*/*.gz")):
        shutil.copy(file, file.with_name(f"copy{file.name}"))
    trained, scored = ({name.removeprefix("copy") for name in side} for side in load_sides(config))
    assert scored
    assert not trained & scored


@pytest.mark.parametrize("make_config", [make_tiny_config, make_classifier_config])
def test_eval_file_named_through_symlink_is_excluded_from_training(tmp_path, make_config):
    directory = tmp_path / "data"
    directory.mkdir()
    write_table(directory / "train.csv", ROWS)
    write_table(directory / "dev.csv", [("!!!", "no"), ("!!", "yes")])
    (tmp_path / "link").symlink_to(directory)
    config = make_config(directory, data__eval=str(tmp_path / "link/dev.csv"))
    training_text, eval_text = map("".join, load_sides(config))
    assert "!" in eval_text
    assert "!" not in training_text


def write_chats(path, numbers, key_order):
    rows = []
    for number in numbers:
        messages = [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": make_document(number, 1)},
        ]
        rows.append(
            {"messages": [{key: message[key] for key in key_order} for message in messages]}
        )
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_eval_chats_with_other_key_order_are_excluded_from_training(tmp_path):
    train_file = write_chats(tmp_path / "train.jsonl", range(10), ["role", "content"])
    eval_file = write_chats(tmp_path / "dev.jsonl", range(4), ["content", "role"])
    config = create_config("chats", tmp_path, train_file, data__eval=eval_file)
    assert load_split(config).trained == {f"<{number}.0>" for number in range(4, 10)}


def test_version_1_holdout_of_chats_is_migrated_to_same_rows(tmp_path):
    train_file = write_chats(tmp_path / "train.jsonl", range(10), ["role", "content"])
    config = create_config("chats", tmp_path, train_file)
    row_repr = (
        "Conversation(messages=[{'role': 'user', 'content': 'Q'}, "
        "{'role': 'assistant', 'content': '<%d.0>'}], tools=None)"
    )
    keys = [xxhash.xxh3_128_hexdigest((row_repr % number).encode())[:16] for number in (2, 7)]
    assets = resolve_workload(config).assets
    assets.write_json("held_out.json", {"share": config.data.holdout, "keys": keys})
    for _ in range(2):  # The second start reads the migrated file.
        _, scored, assets = load_split(config, assets)
        assert scored == {"<2.0>", "<7.0>"}
