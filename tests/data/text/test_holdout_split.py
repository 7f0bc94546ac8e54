"""The holdout of running text shares no document and no long passage with any training source."""

import pytest
from support.datasets import generate_text
from support.tagged_data import describe_examples, load_split, make_document
from support.tiny_configs import make_tiny_config, resolve_workload


def test_duplicate_of_held_out_file_is_excluded_from_training(tmp_path):
    for name in "a.txt", "b.txt":
        (tmp_path / name).write_text(generate_text(500) + "!" * 20)
    workload = resolve_workload(make_tiny_config(tmp_path))
    training_text, holdout_text = map("".join, describe_examples(workload))
    assert "!" in holdout_text
    assert "!" not in training_text


def test_holdout_is_disjoint_from_source_nested_in_another(tmp_path):
    for number, name in enumerate("ab"):
        (tmp_path / f"{name}.txt").write_text(make_document(number, 1000))
    config = make_tiny_config(f"{tmp_path},{tmp_path}/b.txt", data__weights=(1, 1))
    trained, scored, _ = load_split(config)
    assert "<1.999>" in scored
    assert not trained & scored


def test_holdout_is_disjoint_from_source_that_concatenates_another(tmp_path, caplog):
    (tmp_path / "part.txt").write_text(make_document(0, 500))
    (tmp_path / "all.txt").write_text(make_document(0, 500) + make_document(1, 500))
    config = make_tiny_config(f"{tmp_path}/all.txt,{tmp_path}/part.txt", data__weights=(1, 1))
    trained, scored, _ = load_split(config)
    assert "<1.499>" in scored
    assert "part.txt in the holdout are also training data, so are not scored" in caplog.text
    assert not trained & scored


@pytest.mark.parametrize("passage_length", [600, 2000])
def test_passage_repeated_in_one_source_is_on_only_one_side(tmp_path, passage_length):
    passage = make_document(1, 400)[:passage_length]
    (tmp_path / "a.txt").write_text(passage + make_document(0, 4000) + passage)
    trained, scored, _ = load_split(make_tiny_config(tmp_path))
    assert len(scored) > 100
    assert not trained & scored


def test_holdout_of_truncated_document_excludes_trained_text(tmp_path):
    text = make_document(0, 2000)
    (tmp_path / "a.txt").write_text(text)
    trained, _, assets = load_split(make_tiny_config(tmp_path))
    (tmp_path / "a.txt").write_text(text[:-300])
    scored = load_split(make_tiny_config(tmp_path), assets).scored
    assert scored
    assert not scored & trained
