"""A label that is a sequence is not read as a set of classes."""

import pytest
from support.table_files import create_labelled_records, write_records
from support.tiny_configs import make_classifier_config, resolve_workload

from crossbeam import InputError

SENTENCES = [["Ada", "lives", "in", "Rome"], ["It", "rains"], ["Bob", "met", "Ada"]] * 3
TAGS = [["B-PER", "O", "O", "B-LOC"], ["O", "O"], ["B-PER", "O", "B-PER"]] * 3
TAG_IDS = [[1, 0, 0, 2], [0, 0], [1, 0, 1]] * 3


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("texts", [SENTENCES, list(map(" ".join, SENTENCES))], ids=["list", "str"])
@pytest.mark.parametrize(
    "labels", [TAGS, TAG_IDS, list(map(" ".join, TAGS))], ids=["names", "ids", "str"]
)
def test_per_token_tags_are_rejected(tmp_path, suffix, texts, labels):
    records = [{"text": text, "ner_tags": tags} for text, tags in zip(texts, labels, strict=True)]
    path = write_records(tmp_path / f"rows.{suffix}", records)
    with pytest.raises(InputError, match="data.label=ner_tags holds a tag for each token"):
        resolve_workload(make_classifier_config(path, data__label="ner_tags")).mixture()


def test_multi_hot_vectors_are_rejected(tmp_path):
    path = write_records(tmp_path / "a.jsonl", create_labelled_records([[0, 1, 1], [1, 0, 0]]))
    with pytest.raises(InputError, match="vector of 3 zeros and ones"):
        resolve_workload(make_classifier_config(path)).mixture()


def test_keyword_lists_are_accepted(tmp_path):
    path = write_records(tmp_path / "a.jsonl", create_labelled_records([["a", "b"], ["c", "a"]]))
    assert resolve_workload(make_classifier_config(path)).task.class_names == ["a", "b", "c"]
