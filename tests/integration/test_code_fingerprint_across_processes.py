"""A code fingerprint doesn't depend on the process that computes it."""

import os
import subprocess
import sys

from support import ROOT
from support.user_recipes import SOURCES, write_recipe

SCRIPT = """
import pathlib, sys, crossbeam
from crossbeam.experiment.code_fingerprint import compute_fingerprint
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.py")):
    print(path.stem, compute_fingerprint(crossbeam.get_config(path)))
"""


def compute_fingerprints(directory, hash_seed, prefix):
    """Returns a line for the fingerprint of each recipe, as a new process computes it."""
    directory.mkdir()
    for kind, source in SOURCES.items():
        if kind != "globals":
            write_recipe(directory / f"{kind}_recipe.py", source, prefix)
    env = os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    argv = [sys.executable, "-c", SCRIPT, directory]
    return subprocess.check_output(argv, env=env, text=True).splitlines()


def test_fingerprint_is_independent_of_hash_seed_directory_and_line_numbers(tmp_path):
    expected = compute_fingerprints(tmp_path / "first", 0, "")
    actual = compute_fingerprints(tmp_path / "second", 1, "\n# A comment.\n\n")
    assert len(expected) == len(SOURCES) - 1
    assert actual == expected
