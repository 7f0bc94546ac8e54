"""`crossbeam report` overwrites an earlier report, and no other file."""

import pytest
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam import cli


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return crossbeam.train(make_toy_config(), tmp_path_factory.mktemp("run")).workdir


def write_report(workdir, output_path):
    cli.run_command(["report", str(workdir), f"--out={output_path}"])


def test_report_overwrites_an_earlier_report(workdir, tmp_path):
    write_report(workdir, tmp_path / "report.html")
    write_report(workdir, tmp_path / "report.html")


def test_report_does_not_overwrite_another_file(workdir, tmp_path):
    output_path = tmp_path / "thesis.html"
    output_path.write_text("user content")
    with pytest.raises(crossbeam.InputError, match="is not a crossbeam report"):
        write_report(workdir, output_path)
    assert output_path.read_text() == "user content"
