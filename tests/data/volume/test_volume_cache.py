"""The cache of preprocessed volumes."""

import numpy as np
from support.tiny_configs import make_volume_config, resolve_workload


def load_first_image(config):
    (source,) = resolve_workload(config).mixture()
    return np.array(source[0].load_image())


def test_corrupt_image_array_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "cache"))
    config = make_volume_config(tmp_path)
    expected = load_first_image(config)
    for array_file in tmp_path.glob("cache/volumes/*.image.npy"):
        array_file.write_bytes(array_file.read_bytes()[:-8] + bytes(8))
    assert np.array_equal(load_first_image(config), expected)
