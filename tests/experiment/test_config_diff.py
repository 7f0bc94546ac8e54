"""A resume rejects an edit to the user's code until `allow_change` has `code`."""

import sys

import pytest

import crossbeam
from crossbeam.analysis.inspection import describe_run

RECIPE_SOURCE = '''
import optax, crossbeam, penalties
from support import toy_workloads
SCALE = 1.0

class Custom(toy_workloads.RegressionWorkload):
    def model(self, rngs):
        """Small."""
        return toy_workloads.ToyMlp(rngs)

    def loss(self, model, batch):
        return super().loss(model, batch)["loss"] * SCALE + penalties.get_floor()  # Squared.

    def predict(self, model, inputs):
        return 1

def get_config():
    optimizer = optax.sgd(0.01, momentum=0.5)
    return toy_workloads.make_toy_config(Custom, steps=STEPS, optimizer__custom=optimizer)
'''
PENALTIES_SOURCE = "def get_floor():\n    return 0.0\n"
NEW_METHOD = "    def collate(self, rows): return super().collate(rows)\n"


@pytest.fixture
def train_recipe(tmp_path, monkeypatch):
    """A function that trains in `tmp_path`/run, after it replaces `old` with `new` in the code."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def train_recipe(steps, old="", new="", allow_change=()):
        """Trains or resumes the recipe, with `old` replaced by `new` in its source files."""
        recipe_source = RECIPE_SOURCE.replace("STEPS", str(steps))
        (tmp_path / "recipe.py").write_text(recipe_source.replace(old, new))
        (tmp_path / "penalties.py").write_text(PENALTIES_SOURCE.replace(old, new))
        sys.modules.pop("penalties", None)
        crossbeam.train(tmp_path / "recipe.py", tmp_path / "run", allow_change=allow_change)

    return train_recipe


def assert_code_version_count(workdir, expected_count):
    code_paths = list(workdir.glob("code/*"))
    assert len(code_paths) == expected_count
    assert all("penalties.get_floor()" in path.read_text() for path in code_paths)


@pytest.mark.parametrize(
    ("old", "new", "expected_name"),
    [
        ("* SCALE", "/ SCALE", "Custom.loss"),
        ("SCALE = 1.0", "SCALE = 2.0", "Custom.loss"),
        ("ToyMlp(rngs)", "ToyMlp(rngs, False)", "Custom.model"),
        ("return 0.0", "return 0.5", "get_floor"),
        ("momentum=0.5", "momentum=0.9", "Optax"),
        ("    def predict", f"{NEW_METHOD}    def predict", "Custom"),
    ],
)
def test_code_edit_requires_allow_change(tmp_path, train_recipe, old, new, expected_name):
    train_recipe(2)
    expected_message = f"your code .*{expected_name}.*--allow_change=code"
    with pytest.raises(crossbeam.InputError, match=expected_message):
        train_recipe(3, old, new)
    train_recipe(3, old, new, allow_change="code")
    assert [change["field"] for change in describe_run(tmp_path / "run")["changes"]] == ["code"]
    assert_code_version_count(tmp_path / "run", 2)


@pytest.mark.parametrize(
    ("old", "new"),
    [("# Squared.", "\n        # A comment."), ('"""Small."""', ""), ("return 1", "return 2")],
    ids=["comment", "docstring", "predict"],
)
def test_edit_without_effect_on_training_is_not_a_change(tmp_path, train_recipe, old, new):
    train_recipe(2)
    train_recipe(3, old, new)
    assert describe_run(tmp_path / "run")["changes"] == []
    assert_code_version_count(tmp_path / "run", 1)
