"""Files within the limits are streamed. integration/test_decompression_bombs.py exceeds them."""

import json
import tracemalloc

import pytest
from support.table_files import MIB, write_repetitive_gzip

from crossbeam.data.tabular import table_reader


@pytest.mark.parametrize("suffix", ["json", "csv", "tsv"])
def test_table_is_streamed_in_constant_memory(tmp_path, suffix):
    texts = [f"{index} {'word ' * 400}" for index in range(5000)]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "json":
        path.write_text(json.dumps([{"text": text} for text in texts]))
    else:
        path.write_text("\n".join(["text", *texts]))
    tracemalloc.start()
    try:
        for (_, cells), text in zip(table_reader.read_rows(path, ["text"]), texts, strict=True):
            assert cells == [text]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 5


def test_highly_compressible_file_below_limit_is_read(tmp_path):
    path = tmp_path / "rows.jsonl.gz"
    line = json.dumps({"text": "a" * (2**16 - 13)}).encode() + b"\n"
    write_repetitive_gzip(path, b"", line, 64 * MIB)
    assert sum(1 for _ in table_reader.read_rows(path, ["text"])) == 1024
