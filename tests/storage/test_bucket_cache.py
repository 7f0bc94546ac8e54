"""The local copy of a bucket's object is never stale or corrupt."""

import io

import pytest
from support.corruption import flip_bit

from crossbeam.storage import bucket_cache, paths

URL = "gs://bucket/model.safetensors"


class FakeBucket:
    """An fsspec file system with one object, whose size is the same in every version."""

    def __init__(self):
        self.versions = [b"first"]
        self.download_count = 0

    def info(self, url):
        return {"size": 5, "generation": len(self.versions)}

    def open(self, url, mode):
        self.download_count += 1
        return io.BytesIO(self.versions[-1])


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    fake_bucket = FakeBucket()
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path))
    monkeypatch.setattr(paths, "get_filesystem", lambda url: fake_bucket)
    return fake_bucket


def test_unchanged_object_is_downloaded_once(bucket):
    path = bucket_cache.fetch_copy(URL).path
    assert bucket_cache.fetch_copy(URL).path == path
    assert bucket.download_count == 1


@pytest.mark.parametrize("suffix", ["", ".checksum"])
def test_corrupt_cache_file_is_replaced(bucket, suffix):
    path = bucket_cache.fetch_copy(URL).path
    flip_bit(path.with_suffix(suffix), index=0)
    assert bucket_cache.fetch_copy(URL).path.read_bytes() == b"first"


def test_new_version_is_downloaded(bucket):
    bucket_cache.fetch_copy(URL)
    bucket.versions.append(b"later")
    assert bucket_cache.fetch_copy(URL).path.read_bytes() == b"later"
