"""How `crossbeam predict` reads and writes the tables of a classifier."""

import csv
import resource

import pandas as pd
import pytest
from support.datasets import generate_text, write_table
from support.tiny_configs import make_classifier_config

import crossbeam
from crossbeam import InputError, cli


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict")
    rows = [(generate_text(9, index), ["=1+1", "-5"][index % 2]) for index in range(20)]
    path = write_table(directory / "a.csv", rows)
    crossbeam.train(make_classifier_config(path, steps=0, data__task="classes"), directory / "run")
    return directory / "run"


def run_predict(workdir, *args):
    cli.run_command(["predict", f"--workdir={workdir}", *args])


@pytest.mark.parametrize("name", ["missing.csv", "my reviews.CSV", "new.xlsx", "a/b.json.zst"])
def test_missing_input_file_is_rejected(workdir, name):
    with pytest.raises(InputError, match="no such file"):
        run_predict(workdir, f"--input={name}")


def test_empty_input_row_gives_empty_output_row(workdir, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text\nfirst\n\nthird\n\n")
    run_predict(workdir, f"--input={tmp_path}/a.csv")
    output_rows = csv.reader(capsys.readouterr().out.splitlines())
    assert [bool(row[0]) for row in output_rows] == [True, True, False, True]


def test_output_escapes_formulas_but_not_numbers(workdir, capsys, monkeypatch):
    predictions = pd.DataFrame({"=a": ["+44-20-7946", "=1+1", "@x", "-5", -1.5, "a-b"]})
    monkeypatch.setattr(crossbeam.Run, "predict", lambda *_: predictions)
    run_predict(workdir, "--input=a")
    expected = ["'=a", "'+44-20-7946", "'=1+1", "'@x", "-5", "-1.5", "a-b"]
    assert capsys.readouterr().out.split() == expected


def test_failed_write_leaves_no_output_file(workdir, tmp_path, monkeypatch):
    monkeypatch.setattr(crossbeam.Run, "predict", lambda *_: "a" * 10**5)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard_limit))
    try:
        with pytest.raises(OSError, match="too large"):
            run_predict(workdir, "--input=a", f"--out={tmp_path}/a.txt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert not list(tmp_path.iterdir())
