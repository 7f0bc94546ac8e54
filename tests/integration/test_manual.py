"""Runs the manual's `sh` and `python` blocks. A `console` block needs a cluster, a GPU or days."""

import re
import subprocess
import sys

import pytest
from support import ROOT
from support.datasets import generate_text, write_color_images

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_environment")]
SNIPPET = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if SNIPPET.search(page.read_text())
]


def write_snippet_inputs(directory):
    """Creates the files that the manual tells the reader to supply."""
    for name in "text.txt", "other.txt":
        (directory / name).write_text(generate_text(20_000, seed=len(name)))
    reviews = [f"{generate_text(40, seed)!r},{('good', 'bad')[seed % 2]}" for seed in range(40)]
    (directory / "reviews.csv").write_text("\n".join(["review,verdict", *reviews]))
    images = write_color_images(directory)
    (directory / "photos").symlink_to(images)
    (directory / "new_photos").symlink_to(images / "red")
    (directory / "examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_snippets_run_in_order(page, tmp_path):
    write_snippet_inputs(tmp_path)
    for language, code in SNIPPET.findall(page.read_text()):
        argv = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        subprocess.run(argv, cwd=tmp_path, check=True)
