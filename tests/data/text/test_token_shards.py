"""Token shards, each written as the documentation of its format describes."""

import functools
import struct

import numpy as np
import pytest
from support.tiny_configs import make_tiny_config, resolve_workload

from crossbeam import InputError

IDS = np.random.default_rng(0).integers(1, 5000, 20_000)


def write_llm_c_shard(directory, ids, name="a", magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path = directory / f"{name}.bin"
    path.write_bytes(header.tobytes() + ids.astype(dtype).tobytes())
    return path


def write_headerless_shard(directory, ids, name="a.bin", dtype="<u2"):
    ids.astype(dtype).tofile(directory / name)
    return directory / name


def write_numpy_shard(directory, ids):
    np.save(directory / "a.npy", ids.reshape(-1, 100))
    return directory / "a.npy"


def write_megatron_shard(directory, ids):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 2, 3)
    lengths = np.array([len(ids) - 7, 7], "<i4")
    offsets = np.array([0, 4 * lengths[0]], "<i8")
    document_indices = np.arange(3, dtype="<i8")
    index = header + lengths.tobytes() + offsets.tobytes() + document_indices.tobytes()
    (directory / "a.idx").write_bytes(index)
    return write_headerless_shard(directory, ids, dtype="<i4")


WRITERS = {
    "llm.c": write_llm_c_shard,
    "llm.c for Llama 3": functools.partial(
        write_llm_c_shard, magic=20240801, version=7, dtype="<u4"
    ),
    "nanoGPT": write_headerless_shard,
    "OLMo": functools.partial(write_headerless_shard, name="a.npy", dtype="<u4"),
    "NumPy": write_numpy_shard,
    "Megatron": write_megatron_shard,
}


def load_source(path, **changes):
    config = make_tiny_config(path, **{"model__vocab_size": 5000, "data__holdout": 0} | changes)
    return resolve_workload(config).mixture()[0]


def read_targets(source):
    targets = np.concatenate([source[index][1:] for index in range(len(source))])
    return targets[targets >= 0]


@pytest.mark.parametrize("shard_format", WRITERS)
def test_shard_gives_its_ids(tmp_path, shard_format):
    WRITERS[shard_format](tmp_path, IDS)
    np.testing.assert_array_equal(read_targets(load_source(tmp_path)), IDS[1:])


@pytest.mark.parametrize("shard_format", WRITERS)
def test_shard_is_rejected_after_truncation(tmp_path, shard_format):
    path = WRITERS[shard_format](tmp_path, IDS)
    load_source(tmp_path)
    # Without a header, only a partial token shows that a file is truncated.
    removed_bytes = 1 if shard_format in ("nanoGPT", "OLMo") else 400
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        load_source(tmp_path)


def test_windows_span_shard_boundaries(tmp_path):
    for name, ids in zip("abc", np.split(IDS, [5, 9000]), strict=True):
        write_llm_c_shard(tmp_path, ids, name)
    np.testing.assert_array_equal(read_targets(load_source(f"{tmp_path}/*.bin")), IDS[1:])


def test_megatron_shard_is_found_by_path_without_suffix(tmp_path):
    write_megatron_shard(tmp_path, IDS)
    np.testing.assert_array_equal(read_targets(load_source(tmp_path / "a")), IDS[1:])


def test_id_outside_vocabulary_at_start_of_shard_is_rejected_on_load(tmp_path):
    expected_message = r"a\.bin holds the token id 4999, .* of 256.*data.tokenizer"
    with pytest.raises(InputError, match=expected_message):
        load_source(write_llm_c_shard(tmp_path, IDS), model__vocab_size=0)


def test_id_outside_vocabulary_in_middle_of_shard_is_rejected_on_read(tmp_path):
    source = load_source(write_llm_c_shard(tmp_path, np.r_[IDS[:10_000], 5000, IDS]))
    with pytest.raises(InputError, match="id 5000"):
        read_targets(source)


def test_copy_of_eval_shard_is_excluded_from_training(tmp_path):
    train_directory = tmp_path / "data"
    train_directory.mkdir()
    write_llm_c_shard(train_directory, IDS[:900], "train")
    write_llm_c_shard(train_directory, IDS[900:], "copy")
    eval_shard = write_llm_c_shard(tmp_path, IDS[900:], "val")
    source = load_source(train_directory, data__eval=eval_shard)
    np.testing.assert_array_equal(read_targets(source), IDS[1:900])


def test_edit_in_middle_of_shard_changes_fingerprint(tmp_path):
    original = load_source(write_llm_c_shard(tmp_path, IDS))
    edited = load_source(write_llm_c_shard(tmp_path, np.r_[IDS[:10_000], 7, IDS[10_001:]]))
    assert edited.fingerprint["content"] != original.fingerprint["content"]


def test_text_file_beside_shards_is_rejected(tmp_path):
    write_llm_c_shard(tmp_path, IDS)
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(InputError, match=r"notes\.txt is not an uncompressed token shard"):
        load_source(tmp_path)
