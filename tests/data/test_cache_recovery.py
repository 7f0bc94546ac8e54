"""Training recovers from corrupt entries in the cache of tokens and file digests."""

from support.runs import read_training_result
from support.tiny_configs import make_tiny_config

import crossbeam


def test_empty_cache_files_are_regenerated(tmp_path, text, monkeypatch):
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.time", lambda: 2e9)  # The digest of a new file is not cached.
    crossbeam.train(make_tiny_config(text), tmp_path / "first")
    manifests = list(tmp_path.glob("cache/tokens/**/*.json"))
    digests = list(tmp_path.glob("cache/digests/*"))
    assert manifests
    assert digests
    for path in manifests + digests:
        path.write_text("")
    crossbeam.train(make_tiny_config(text), tmp_path / "second")
    assert read_training_result(tmp_path / "second") == read_training_result(tmp_path / "first")
