"""Every cache file that is derived from data is verified when it is read back."""

import shutil
import time
from pathlib import Path

import pytest
from support.corruption import flip_bit, list_nonempty_files
from support.tagged_data import create_config, decode_source, write_documents
from support.tiny_configs import resolve_workload

from crossbeam import InputError
from crossbeam.workloads.parts import tabular_dataset


def load_data_and_assets(config):
    workload = resolve_workload(config)
    sources = [workload.mixture()[0], workload.eval_data()]
    return [(source.fingerprint, decode_source(source)) for source in sources], workload.assets


@pytest.mark.parametrize("kind", ["text", "store", "shards", "table"])
def test_flipped_bit_in_any_cache_file_is_repaired_or_reported(tmp_path, monkeypatch, kind):
    # The hashes of recently written files are not cached.
    future_time = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: future_time)
    monkeypatch.setattr(tabular_dataset, "MIN_CACHED_BYTES", 0)
    cache_root = tmp_path / "caches"
    cache_root.mkdir()
    monkeypatch.setenv("CROSSBEAM_CACHE", str(cache_root / "local"))
    monkeypatch.setenv("CROSSBEAM_SHARED_CACHE", str(cache_root / "shared"))
    train_path = write_documents(tmp_path / "train", range(20), kind)
    eval_path = write_documents(tmp_path / "dev", range(18, 22), kind)
    config = create_config(kind, cache_root, train_path, data__eval=str(eval_path))
    expected = load_data_and_assets(config)

    backup = shutil.copytree(cache_root, tmp_path / "backup")
    for relative_path in list_nonempty_files(backup):
        shutil.rmtree(cache_root)
        shutil.copytree(backup, cache_root)
        if relative_path.startswith("shared/"):  # A local copy would take precedence.
            shutil.rmtree(cache_root / "local")
        flip_bit(cache_root / relative_path, index=-3)
        try:
            assert load_data_and_assets(config) == expected, relative_path
        except InputError as error:
            assert Path(relative_path).name in str(error)
