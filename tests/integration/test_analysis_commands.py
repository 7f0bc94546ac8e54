"""`crossbeam report` and `crossbeam eval --follow`, as real processes."""

import json
from html.parser import HTMLParser

import pytest
from support.processes import finish_process, run_command, start_command
from support.runs import read_metrics
from support.tiny_configs import build_toy_train_args
from support.toy_workloads import make_toy_config

import crossbeam

MARKUP_NAME = "<img src=x onerror=alert(1)>$^$"
MARKUP_SETTING = "</td><script>"


class ParsedPage(HTMLParser):
    """The tags, the links and the text nodes of an HTML page."""

    def __init__(self, page):
        super().__init__()
        self.tags = set()
        self.links = []
        self.texts = set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.add(data)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report on two runs, one of which has markup in its name and in a setting."""
    directory = tmp_path_factory.mktemp("report")
    crossbeam.train(make_toy_config(eval_every=5), directory / "plain")
    config = make_toy_config(eval_every=5, seed=1, data__text=MARKUP_SETTING)
    crossbeam.train(config, directory / MARKUP_NAME)
    output_path = directory / "new/report.html"
    run_command("report", directory / "plain", directory / MARKUP_NAME, f"--out={output_path}")
    return ParsedPage(output_path.read_text())


def test_report_escapes_markup(report):
    assert {MARKUP_NAME, MARKUP_SETTING} <= report.texts
    assert report.tags.isdisjoint({"img", "script", "link"})


def test_report_embeds_plots_and_has_no_external_link(report):
    assert "svg" in report.tags
    assert all(link.startswith("#") for link in report.links)


def test_follow_evaluates_each_checkpoint_until_run_finishes(tmp_path):
    args = build_toy_train_args(tmp_path, steps=30, eval_every=10, checkpoint__every=10)
    run_flags = args[1:3]  # --config and --workdir.
    follower = start_command("eval", *run_flags, "--follow", "--json")
    run_command("train", *run_flags, "--config.steps=10")
    lines = [follower.stdout.readline()]
    finish_process(follower)

    # The follower exited when the run finished, so follow the extended run from step 10.
    run_command(*args)
    stdout, _ = run_command("eval", *run_flags, "--follow", "--json", "--step=10")
    lines += stdout.splitlines()

    logged_losses = {row["step"]: row.get("eval/loss") for row in read_metrics(tmp_path / "run")}
    actual = [(result["step"], result["eval/loss"]) for result in map(json.loads, lines)]
    assert actual == [(step, logged_losses[step]) for step in (10, 10, 20, 30)]
