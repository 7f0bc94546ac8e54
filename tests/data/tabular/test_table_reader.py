"""Reading columns by name or number, from each format and dialect."""

import csv
import io
import json

import pandas as pd
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_configs import make_classifier_config, resolve_workload

from crossbeam import InputError
from crossbeam.data.tabular import table_reader

ROWS = [['He said "no", twice', "yes"], ["plain; text", "no"], ["é", "yes"]]
STANDARD_CSV = 'id,text,label\n1,"He said ""no"", twice",yes\n2,plain; text,no\n3,é,yes\n'
# Each entry is a file name, and content that holds `ROWS`.
DIALECTS = {
    "standard": ("a.csv", STANDARD_CSV),
    "bom_and_crlf": ("a.CSV", "\ufeff" + STANDARD_CSV.replace("\n", "\r\n")),
    "title_and_empty_rows": (
        "a.csv",
        "Reviews, 2026\n\n,,\n" + STANDARD_CSV.replace("text,label", " Text ,LABEL") + ",,\n\n",
    ),
    "trailing_delimiters": ("a.csv", STANDARD_CSV.replace("\n", ",,\n")),
    "semicolons": (
        "a.csv",
        'sep=;\nid;text;label\n1;"He said ""no"", twice";yes\n2;"plain; text";no\n3;é;yes',
    ),
    "unquoted_tsv": ("a.tsv", 'text\tlabel\nHe said "no", twice\tyes\nplain; text\tno\né\tyes\n'),
    "quoted_tsv": ("a.tsv", 'text\tlabel\n"He said ""no"", twice"\tyes\nplain; text\tno\né\tyes\n'),
    "json_lines": (
        "a.jsonl",
        "\n".join(json.dumps({"label": label, "Text": text}) for text, label in ROWS),
    ),
}


def read_cells(path, columns=("text", "label"), header=False):
    return [cells for _, cells in table_reader.read_rows(epath.Path(path), columns, header)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_same_rows(tmp_path, dialect):
    name, content = DIALECTS[dialect]
    (tmp_path / name).write_text(content, newline="")
    assert read_cells(tmp_path / name) == ROWS


def test_parquet_columns_are_selected_by_number(tmp_path):
    pd.DataFrame(ROWS, columns=["a", "b"]).to_parquet(tmp_path / "a.parquet")
    assert read_cells(tmp_path / "a.parquet", ["0", "1"]) == ROWS


def test_headerless_csv_columns_are_selected_by_number(tmp_path):
    (tmp_path / "a.csv").write_text(STANDARD_CSV.partition("\n")[2])
    assert read_cells(tmp_path / "a.csv", ["1", "2"]) == ROWS


@pytest.mark.parametrize(("columns", "header"), [(["1", "2"], True), (["1", "label"], False)])
def test_header_is_skipped_if_header_is_true_or_a_column_is_named(tmp_path, columns, header):
    (tmp_path / "a.csv").write_text(STANDARD_CSV)
    assert read_cells(tmp_path / "a.csv", columns, header) == ROWS


def test_header_with_blank_cell_drops_no_row(tmp_path):
    pd.DataFrame(ROWS, columns=["text", "label"]).to_csv(tmp_path / "a.csv")
    assert read_cells(tmp_path / "a.csv", ["1", "2"], header=True) == ROWS


def test_numeric_column_name_takes_precedence_over_position(tmp_path):
    pd.DataFrame(ROWS, columns=["2", "1"]).to_csv(tmp_path / "a.csv")
    assert read_cells(tmp_path / "a.csv", ["2", "1"], header=True) == ROWS


def test_quoted_empty_cell_is_a_row(tmp_path):
    pd.DataFrame({"text": ["a", "", " b"]}).to_csv(tmp_path / "a.csv", index=False)
    assert read_cells(tmp_path / "a.csv", ["text"]) == [["a"], [""], [" b"]]


def test_literal_quotes_in_tsv_do_not_merge_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"opens\t1\nmiddle\t0\ncloses"\t1\n')
    assert read_cells(tmp_path / "a.tsv") == [['"opens', "1"], ["middle", "0"], ['closes"', "1"]]


@given(st.lists(st.text('ab ,;|"\n', max_size=8), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_output_of_csv_writer_round_trips(tmp_path_factory, texts, delimiter):
    rows = [["label", text] for text in texts]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows([["text", "label"], *rows])
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(buffer.getvalue())
    assert read_cells(path) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,labels\na,1\n", "no column 'label'; did you mean labels"),
        ("text,label\na,1\nb,c,0\n", "line 3 has 3 cells, where 2"),
        ("text,label\na,1\nb\n", "line 3 has 1 cells"),
        ('text,label\n"a,b,1\nc,0\n', "line 2 has a quote that isn't closed"),
        ("text,label\na,1\ntext,label\n", "line 3 repeats the header"),
        ("text,text,label\na,b,1\n", "2 columns named 'text'"),
        ("\n", "holds no rows"),
    ],
)
def test_malformed_table_is_rejected_with_line_number(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_cells(tmp_path / "a.csv")


def test_spreadsheet_gives_same_examples_as_csv(tmp_path):
    def compute_content_hash(path):
        (source,) = resolve_workload(make_classifier_config(path, data__holdout=0)).mixture()
        return source.fingerprint["content"]

    table = pd.DataFrame({"text": ["one", "two", 3], "label": [1, 0, 1]})
    table.to_csv(tmp_path / "a.csv")
    table.to_excel(tmp_path / "a.xlsx", startrow=2)
    assert compute_content_hash(tmp_path / "a.xlsx") == compute_content_hash(tmp_path / "a.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "row_count", "positive_count"), [("train", 3668, 2474), ("dev", 408, 279)]
)
def test_mrpc_gives_all_published_rows(real_data, split, row_count, positive_count):
    path = real_data / f"glue/MRPC/{split}.tsv"
    rows = read_cells(path, ["#1 String", "#2 String", "Quality"])
    assert len(rows) == row_count
    assert [label for _, _, label in rows].count("1") == positive_count
    expected_texts = [line.split("\t")[3:] for line in path.read_text().splitlines()[1:]]
    assert [row[:2] for row in rows] == expected_texts
