"""Documents and long passages count as overlap, but short passages and boilerplate do not."""

import random

import numpy as np
import pytest
from support.datasets import generate_text
from support.tagged_data import (
    decode_source,
    find_tags,
    load_split,
    load_workload,
    make_document,
    write_documents,
)
from support.tiny_configs import make_tiny_config


def make_templated_lines(line_count, seed, template_length=200):
    """Returns lines that share a prefix of `template_length`, and end in random numbers."""
    rng = random.Random(seed)
    template = generate_text(template_length).replace("\n", " ")
    return [f"{template} {rng.randrange(10**15)}\n" for _ in range(line_count)]


def get_unique_suffix(line):
    return line[-12:]


def write_file(path, content):
    """Writes a string or a list of lines, and returns the path as a setting's value."""
    path.write_text("".join(content))
    return str(path)


def test_documents_of_eval_shard_are_excluded_from_training(tmp_path, caplog):
    train_shard = write_documents(tmp_path / "train", range(50), "shards")
    eval_shard = write_documents(tmp_path / "val", [31, 7, 20], "shards")
    trained, scored, _ = load_split(make_tiny_config(train_shard, data__eval=str(eval_shard)))
    assert len(scored) == 3 * 4
    assert len(trained) == 47 * 4
    assert not trained & scored
    assert "3 other document(s) are also in data.eval" in caplog.text


@pytest.mark.parametrize(("suffix", "dtype"), [(".txt", "u1"), (".bin", "<u2")])
def test_excerpt_in_eval_set_is_excluded_from_training(tmp_path, suffix, dtype):
    text = make_document(0, 1000)
    train_file = tmp_path / f"train{suffix}"
    eval_file = tmp_path / f"val{suffix}"
    np.array(list(text.encode()), dtype).tofile(train_file)
    np.array(list(text[2000:2400].encode()), dtype).tofile(eval_file)
    trained, scored, _ = load_split(make_tiny_config(train_file, data__eval=str(eval_file)))
    assert scored == find_tags(text[2000:2400])
    assert trained == find_tags(text[:2000] + " " + text[2400:])


def test_short_shared_passage_remains_on_both_sides(tmp_path):
    header = make_document(0, 20)
    train_text = header + generate_text(2000, seed=0)
    eval_text = header + generate_text(2000, seed=1)
    train_file = write_file(tmp_path / "train.txt", train_text)
    eval_file = write_file(tmp_path / "val.txt", eval_text)
    workload = load_workload(make_tiny_config(train_file, data__eval=eval_file))
    assert decode_source(workload.mixture()[0]) == train_text
    assert decode_source(workload.eval_data()) == eval_text


def test_passage_excluded_from_training_is_not_recorded_as_trained(tmp_path):
    text = make_document(0, 1000)
    train_file = write_file(tmp_path / "train.txt", text)
    excerpt_file = write_file(tmp_path / "dev.txt", text[2000:3000])
    other_file = write_file(tmp_path / "other.txt", generate_text(1000))
    parent = load_workload(make_tiny_config(train_file, data__eval=excerpt_file))
    child = load_workload(make_tiny_config(other_file, data__eval=train_file), parent.assets)
    assert decode_source(child.eval_data()) == text[2000:3000]


@pytest.mark.parametrize("copied_count", [20, 90])
def test_trained_lines_of_templated_text_are_not_scored(tmp_path, copied_count):
    trained_lines = make_templated_lines(300, seed=0)
    new_lines = make_templated_lines(100 - copied_count, seed=1)
    parent_file = write_file(tmp_path / "a.txt", trained_lines)
    child_file = write_file(tmp_path / "b.txt", generate_text(1000, seed=5))
    eval_file = write_file(tmp_path / "dev.txt", trained_lines[50 : 50 + copied_count] + new_lines)
    parent = load_workload(make_tiny_config(parent_file))
    child = load_workload(make_tiny_config(child_file, data__eval=eval_file), parent.assets)
    scored_text = decode_source(child.eval_data())
    assert scored_text
    assert not any(get_unique_suffix(line) in scored_text for line in trained_lines)


def test_exactly_the_templated_lines_in_eval_set_are_excluded_from_training(tmp_path):
    lines = make_templated_lines(300, seed=0)
    train_file = write_file(tmp_path / "train.txt", lines)
    eval_file = write_file(tmp_path / "dev.txt", lines[50:70] + make_templated_lines(80, seed=1))
    workload = load_workload(make_tiny_config(train_file, data__eval=eval_file))
    trained_text = decode_source(workload.mixture()[0])
    excluded_indices = [
        index for index, line in enumerate(lines) if get_unique_suffix(line) not in trained_text
    ]
    assert excluded_indices == list(range(50, 70))


class TestTextsThatShareOnlyTemplate:
    @pytest.fixture(scope="class", params=[(300, 200), (300, 700), (30_000, 200)], ids=str)
    @classmethod
    def files(cls, request, tmp_path_factory):
        """Three files whose lines have the same template, and different numbers."""
        first_line_count, template_length = request.param
        directory = tmp_path_factory.mktemp("templated")
        paths = [directory / f"{name}.txt" for name in ("a", "b", "dev")]
        for seed, line_count in enumerate([first_line_count, 300, 100]):
            write_file(paths[seed], make_templated_lines(line_count, seed, template_length))
        return paths

    def test_eval_set_is_scored_in_full(self, files):
        parent_file, child_file, eval_file = files
        parent = load_workload(make_tiny_config(parent_file))
        config = make_tiny_config(child_file, data__eval=str(eval_file))
        child = load_workload(config, parent.assets)
        assert decode_source(child.eval_data()) == eval_file.read_text()

    def test_parent_run_does_not_change_holdout(self, files):
        parent_file, child_file, _ = files
        expected = decode_source(load_workload(make_tiny_config(child_file)).eval_data())
        parent = load_workload(make_tiny_config(parent_file))
        child = load_workload(make_tiny_config(child_file), parent.assets)
        assert decode_source(child.eval_data()) == expected

    def test_other_source_of_mixture_does_not_change_holdout(self, files):
        first_file, second_file, _ = files
        expected = decode_source(load_workload(make_tiny_config(second_file)).eval_data())
        config = make_tiny_config(f"{first_file},{second_file}", data__weights=(1, 1))
        _, second_holdout = load_workload(config).corpus.load_eval_sources()
        assert decode_source(second_holdout) == expected
