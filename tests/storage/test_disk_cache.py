"""A corrupt file in the volume or the image cache is detected, and is computed again."""

import jax
import numpy as np
import pytest
from support.corruption import FLIP_COUNT, flip_random_bit, list_nonempty_files
from support.tiny_configs import make_image_config, make_volume_config, resolve_workload


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def read_volumes(config):
    (source,) = resolve_workload(config).mixture()
    cases = []
    for case in source:
        arrays = [case.load_image(), case.load_mask(), case.load_foreground_indices()]
        cases.append((case.labels, [array.tobytes() for array in arrays]))
    return cases


def read_images(config):
    workload = resolve_workload(config)
    (source,) = workload.mixture()
    generator = np.random.default_rng(0)
    examples = [workload.transform(example, generator, False) for example in source]
    return dict(workload.assets), [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(examples)]


def assert_flipped_bits_are_repaired(cache_directory, read_examples):
    """Corrupts each cache file in turn, and checks the examples and the file after another read."""
    expected_examples = read_examples()
    names = list_nonempty_files(cache_directory)
    names.remove("CACHEDIR.TAG")
    assert len(names) >= 3
    for seed, name in enumerate(names * FLIP_COUNT):
        file = cache_directory / name
        expected_content = file.read_bytes()
        flip_random_bit(file, seed)
        assert read_examples() == expected_examples, name
        assert file.read_bytes() == expected_content, name


def test_flipped_bit_in_volume_cache_is_repaired(tmp_path, cache_root):
    config = make_volume_config(tmp_path, data__holdout=0)
    assert_flipped_bits_are_repaired(cache_root / "volumes", lambda: read_volumes(config))


def test_flipped_bit_in_image_cache_is_repaired(tmp_path, cache_root):
    config = make_image_config("vit", tmp_path)
    assert_flipped_bits_are_repaired(cache_root / "readable", lambda: read_images(config))


def test_volume_corrupted_after_start_is_prepared_again(tmp_path, cache_root):
    config = make_volume_config(tmp_path)
    expected = resolve_workload(config).mixture()[0][0].load_image().tobytes()
    case = resolve_workload(config).mixture()[0][0]
    for file in cache_root.glob("volumes/*.image.npy"):
        file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    assert case.load_image().tobytes() == expected
