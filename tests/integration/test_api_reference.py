import subprocess
import sys

from support import ROOT

import crossbeam

PAGE = ROOT / "docs/api.md"


def test_api_reference_is_up_to_date():
    generated = subprocess.check_output([sys.executable, ROOT / "docs/generate_api.py"], text=True)
    assert PAGE.read_text() == generated


def test_api_reference_covers_every_export():
    page = PAGE.read_text()
    # settings.md documents the `config` package.
    missing = [name for name in crossbeam.__all__ if f"### `crossbeam.{name}" not in page]
    assert missing == ["config"]
