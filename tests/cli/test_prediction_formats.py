"""The file formats of `crossbeam predict --out`, with a language model's responses."""

import bz2
import gzip
import io
import json
import lzma

import pandas as pd
import pyarrow
import pytest
from support.trained_runs import create_bigram_run

from crossbeam import InputError, cli

TABLE_READERS = {
    ".csv": lambda stream: pd.read_csv(stream, dtype=str),
    ".tsv": lambda stream: pd.read_csv(stream, sep="\t", dtype=str),
    ".json": lambda stream: pd.DataFrame(json.load(stream)),
    ".jsonl": lambda stream: pd.DataFrame(map(json.loads, stream)),
    ".ndjson": lambda stream: pd.DataFrame(map(json.loads, stream)),
    ".parquet": pd.read_parquet,
    ".PARQUET": pd.read_parquet,
    ".arrow": pd.read_feather,
    ".feather": pd.read_feather,
}
DECOMPRESSORS = {
    "": bytes,
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda content: pyarrow.input_stream(pyarrow.py_buffer(content), "zstd").read(),
}
LONG_RESPONSE = "7" + "87" * 20  # For --input=7 --max_tokens=40, which exceeds the context.


@pytest.fixture
def predict_to_file(tmp_path_factory, monkeypatch):
    """A function that runs the command on a loaded run, and returns the output file's content."""
    run = create_bigram_run(tmp_path_factory)
    monkeypatch.setattr("crossbeam.cli.arguments.Arguments.open_run", lambda _: run)

    def run_predict(output_path, *flags):
        cli.run_command(["predict", f"--workdir={run.workdir}", f"--out={output_path}", *flags])
        return output_path.read_bytes()

    return run_predict


@pytest.mark.parametrize("suffix", TABLE_READERS)
def test_table_has_the_format_and_compression_of_its_suffix(predict_to_file, tmp_path, suffix):
    input_path = tmp_path / "prompts.csv"
    input_path.write_text('prompt\n"a,\t1"\n3\n')
    for compression, decompress in DECOMPRESSORS.items():
        output_path = tmp_path / f"responses{suffix}{compression}"
        content = predict_to_file(output_path, f"--input={input_path}", "--max_tokens=1")
        table = TABLE_READERS[suffix](io.BytesIO(decompress(content))).fillna("")
        assert table.to_dict("list") == {"prompt": ["a,\t1", "3"], "response": ["2", ""]}


@pytest.mark.parametrize("suffix", TABLE_READERS)
def test_single_response_is_written_as_a_table_with_its_note(predict_to_file, tmp_path, suffix):
    content = predict_to_file(tmp_path / f"response{suffix}", "--input=7", "--max_tokens=40")
    table = TABLE_READERS[suffix](io.BytesIO(content))
    assert table["response"].tolist() == [LONG_RESPONSE]
    assert "context" in table["note"][0]


def test_text_file_ends_with_the_note(predict_to_file, tmp_path):
    content = predict_to_file(tmp_path / "response.txt", "--input=7", "--max_tokens=40")
    response, note = content.decode().splitlines()
    assert response == LONG_RESPONSE
    assert note.startswith("[note: Generation passed the context")


@pytest.mark.parametrize("name", ["x.xlsx", "x.ods", "x.xls.gz", "x.orc", "x.csv.zip", "x.npy"])
def test_unsupported_format_is_rejected_before_the_run_is_opened(tmp_path, name):
    args = ["predict", f"--workdir={tmp_path}/missing", "--input=a", f"--out={tmp_path}/{name}"]
    with pytest.raises(InputError, match="predict writes no"):
        cli.run_command(args)
