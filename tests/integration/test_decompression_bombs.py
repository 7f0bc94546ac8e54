"""A small file that expands beyond a limit raises InputError, whatever its format."""

import gzip
import itertools
import resource
import struct
import subprocess
import sys
import zipfile

import nibabel
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from support.table_files import MIB, write_repetitive_gzip

ADDRESS_SPACE_BYTES = 3 * 2**30
# Reads each file in its arguments, and prints one line with the outcome.
READER_SCRIPT = """
import sys
from crossbeam.data.image import classification_dataset, image_processing
from crossbeam.data.tabular import table_reader
from crossbeam.data.volume import nifti

def read_file(path):
    if ".nii" in path:
        with nifti.open_volume(path) as volume:
            nifti.preprocess_volume(volume, path, (1, 1, 1), ())
    elif ".png" in path:
        image_processing.decode_image(path)
    elif ".npz" in path or "idx3" in path:
        classification_dataset.read_labelled_images([path], "")
    else:
        list(table_reader.read_rows(path, ["text"]))

for path in sys.argv[1:]:
    try:
        read_file(path)
        print("accepted", flush=True)
    except Exception as error:
        print(type(error).__name__, str(error).replace(path, "FILE"), flush=True)
"""


def write_zip_bomb(path, member_name):
    """The directory declares 4,000 MiB. No reader should reach the content."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, bytes(MIB))
        archive.infolist()[0].file_size = 4000 * MIB


def write_parquet_of_one_repeated_text(path):
    column = pyarrow.DictionaryArray.from_arrays(np.zeros(4096, np.int32), ["a" * MIB])
    table = pyarrow.table({"text": column})
    pyarrow.parquet.write_table(table, path, compression="zstd", dictionary_pagesize_limit=2**30)


def write_arrow_of_one_repeated_text(path):
    column = pyarrow.DictionaryArray.from_arrays(np.zeros(4096, np.int32), ["a" * MIB])
    pyarrow.feather.write_feather(pyarrow.table({"text": column}), path)


def write_arrow_with_inflated_buffer_size(path):
    text_bytes = 1_234_560
    table = pyarrow.table({"text": ["a" * text_bytes]})
    pyarrow.feather.write_feather(table, path, compression="zstd")
    true_size = struct.pack("<q", text_bytes)
    inflated_size = struct.pack("<q", 4 * 2**30)
    path.write_bytes(path.read_bytes().replace(true_size, inflated_size))


def write_sparse_spreadsheet(path):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "text"
    workbook.active["CZ900000"] = "stray"
    workbook.save(path)


def write_spreadsheet_of_one_repeated_text(path):
    cell = f'<table:table-cell office:value-type="string"><text:p>{"a" * 2**15}</text:p>'
    row = f'<table:table-row table:number-rows-repeated="1000000">{cell}</table:table-cell>'
    sheet = f'<table:table table:name="a">{row}</table:table-row></table:table>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")


def write_volume_bomb(path):
    header = nibabel.Nifti1Image(np.zeros((1, 1, 1), np.float32), np.eye(4)).header
    header.set_data_shape((1024, 1024, 1024))
    header["vox_offset"] = 352
    write_repetitive_gzip(path, header.binaryblock + bytes(4), b"\0", 4096 * MIB)


def write_idx_bomb(path):
    write_repetitive_gzip(path, b"\0\0\x08\x03", b"\0")
    path.with_name("a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x01"))


EXPANSION_ERROR = "expands to more than the limit"
# For each file name, a function that writes the file, and a part of the expected error message.
BOMBS = {
    "list.json.gz": (
        lambda path: write_repetitive_gzip(path, b"[", b'{"text": "a"},'),
        EXPANSION_ERROR,
    ),
    "spaces.json.gz": (
        lambda path: write_repetitive_gzip(path, b"[", b" ", 4096 * MIB),
        EXPANSION_ERROR,
    ),
    "line.jsonl.gz": (
        lambda path: write_repetitive_gzip(path, b'{"text": "', b"a"),
        EXPANSION_ERROR,
    ),
    "cell.csv.gz": (lambda path: write_repetitive_gzip(path, b"text\n", b"a"), EXPANSION_ERROR),
    "long_item.json.gz": (
        lambda path: write_repetitive_gzip(path, b'[{"text": "', b"a", 300 * MIB),
        "item 1 is longer than the limit",
    ),
    "many_values.jsonl.gz": (
        lambda path: write_repetitive_gzip(path, b'{"text": [', b"{},", 100 * MIB),
        "line 1 has more than the limit",
    ),
    "empty_rows.jsonl.gz": (
        lambda path: write_repetitive_gzip(path, b'{"text": "a"}', b"\n", 400 * MIB),
        "empty rows",
    ),
    "nested.jsonl": (
        lambda path: path.write_text('{"text": "a", "b": ' + "[" * 900 + "]" * 900 + "}"),
        "deeper than the limit",
    ),
    "nested.json": (lambda path: path.write_text("[" * 10**6), "deeper than the limit"),
    "repeated.parquet": (write_parquet_of_one_repeated_text, EXPANSION_ERROR),
    "repeated.arrow": (write_arrow_of_one_repeated_text, EXPANSION_ERROR),
    "buffer.arrow": (write_arrow_with_inflated_buffer_size, EXPANSION_ERROR),
    "table.parquet.gz": (lambda path: write_repetitive_gzip(path, b"PAR1", b"\0"), EXPANSION_ERROR),
    "strings.xlsx": (lambda path: write_zip_bomb(path, "xl/sharedStrings.xml"), EXPANSION_ERROR),
    "images.npz": (lambda path: write_zip_bomb(path, "images.npy"), EXPANSION_ERROR),
    "a-images-idx3-ubyte.gz": (write_idx_bomb, EXPANSION_ERROR),
    "image.png.gz": (lambda path: write_repetitive_gzip(path, b"\x89PNG", b"\0"), EXPANSION_ERROR),
    "volume.nii.gz": (write_volume_bomb, "needs 8.0 GiB to decode"),
    "sparse.xlsx": (write_sparse_spreadsheet, EXPANSION_ERROR),
    "repeated.ods": (write_spreadsheet_of_one_repeated_text, EXPANSION_ERROR),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Maps each file of BOMBS to what reading it printed, in a process with limited memory."""
    directory = tmp_path_factory.mktemp("bombs")
    for name, (write_file, _) in BOMBS.items():
        write_file(directory / name)
    limit = (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES)
    script = f"import resource; resource.setrlimit({resource.RLIMIT_AS}, {limit})\n{READER_SCRIPT}"
    paths = [directory / name for name in BOMBS]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    return dict(itertools.zip_longest(BOMBS, result.stdout.splitlines(), fillvalue="crashed"))


@pytest.mark.parametrize("name", BOMBS)
def test_file_over_limit_is_rejected_by_name(outcomes, name):
    _, expected_message = BOMBS[name]
    assert outcomes[name].startswith("InputError FILE")
    assert expected_message in outcomes[name]
