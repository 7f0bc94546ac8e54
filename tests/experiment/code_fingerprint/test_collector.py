"""A resume detects any edit to what the user's code computes, and no other edit."""

import runpy
import sys

import pytest
from support.toy_workloads import RegressionWorkload, make_toy_config
from support.user_recipes import SOURCES, load_config

import crossbeam
from crossbeam.experiment import code_fingerprint
from crossbeam.experiment.code_fingerprint.user_code import UserCode


def find_changes(first_config, load_second_config):
    """Fingerprints the first config before the second is loaded, which may overwrite its file."""
    stored = code_fingerprint.compute_fingerprint(first_config)
    current = code_fingerprint.compute_fingerprint(load_second_config())
    return code_fingerprint.find_changes(stored, current)


def find_changes_after_edit(directory, source):
    """Returns the entries that change when 11 is replaced with 12 in `source`."""
    edited_source = source.replace("11", "12")
    return find_changes(
        load_config(directory, source), lambda: load_config(directory, edited_source)
    )


@pytest.mark.parametrize("kind", ["instance", "bound_method", "regex", "set", "array", "list"])
def test_resume_rejects_an_edited_value(tmp_path, kind):
    crossbeam.train(load_config(tmp_path, SOURCES[kind]), tmp_path / "run")
    with pytest.raises(crossbeam.InputError, match="--allow_change=code"):
        crossbeam.train(load_config(tmp_path, SOURCES[kind].replace("11", "12")), tmp_path / "run")


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_edit_to_any_reachable_value_is_a_change(tmp_path, source):
    assert find_changes_after_edit(tmp_path, source)


@pytest.mark.parametrize(
    "source",
    [
        "other = crossbeam.Config(log_every=11)\nscale = lambda x: other.seed",
        "unused = 11\nscale = lambda x: 1",
        "client = threading.Thread(name='11')\nscale = lambda x: bool(client)",
        "log = logging.getLogger('a')\nlog.setLevel(11)\nscale = lambda x: bool(log)",
        "r = Reward(11)\nr.fingerprint = 'a'\nscale = r",
        "args = argparse.Namespace(rank=4, restart_count=11)\nscale = lambda x: args.rank",
        "import random\nrandom.seed(11)\nfrom random import choice\nscale = lambda x: choice([x])",
        "from numpy.random import rand, seed\nseed(11)\nscale = lambda x: rand()",
        "rng = np.random.default_rng()\nscale = lambda x: rng.random()",
        "from flax import linen\nlayer = linen.Dense(3)\nscale = lambda x: layer.features",
        "import contextlib\nsession = contextlib.nullcontext('id 11')\nscale = lambda x: bool(session)",
        "node = None\nfor _ in range(2000): node = Reward(node)\nscale = lambda x: bool(node)",
    ],
)
def test_edit_that_the_code_does_not_depend_on_is_not_a_change(tmp_path, source):
    assert not find_changes_after_edit(tmp_path, source)


@pytest.mark.parametrize("path", ["output/samples", "output/samples/log.txt"])
@pytest.mark.parametrize("is_absolute", [True, False])
def test_path_that_the_run_creates_is_not_a_change(tmp_path, monkeypatch, path, is_absolute):
    monkeypatch.chdir(tmp_path)
    path = str(tmp_path / path) if is_absolute else path
    source = f"import pathlib\noutput = pathlib.Path({path!r})\nscale = lambda x: bool(output)"

    def load_after_creation():
        (tmp_path / "output/samples").mkdir(parents=True)
        return load_config(tmp_path, source)

    assert not find_changes(load_config(tmp_path, source), load_after_creation)


def test_inference_method_is_included_if_the_loss_calls_it(tmp_path):
    source = """
class Base(toy_workloads.RegressionWorkload):
    def predict(self, model, inputs): return 11
scale = lambda x: Base.predict(None, None, None)
"""
    changes = find_changes_after_edit(tmp_path, source)
    assert changes == ["Base.predict"]


@pytest.mark.parametrize(
    "source",
    [
        "import pkg.losses\nscale = lambda x: pkg.losses.get()",
        "def scale(x):\n from pkg import losses\n return losses.get()",
        "from pkg import losses\nscale = lambda x: getattr(losses, 'g' + 'et')()",
    ],
)
def test_edit_in_an_imported_module_is_a_change(tmp_path, monkeypatch, source):
    def load_with_return_value(value):
        for name in "pkg", "pkg.losses":
            monkeypatch.delitem(sys.modules, name, raising=False)
        (tmp_path / "pkg/losses.py").write_text(f"def get(): return {value}")
        return load_config(tmp_path, source)

    (tmp_path / "pkg").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    assert find_changes(load_with_return_value(1), lambda: load_with_return_value(22)) == ["get"]


def test_fingerprint_describes_the_imported_code_and_not_the_edited_file(tmp_path):
    stale_config = load_config(tmp_path, "scale = lambda x: 1")
    path = tmp_path / "recipe.py"
    path.write_text(path.read_text().replace("lambda x: 1", "lambda x: 22"))
    assert find_changes(stale_config, lambda: runpy.run_path(str(path))["get_config"]())


def test_mutation_during_training_does_not_block_a_resume_in_the_same_process(tmp_path):
    indices = []
    cache = {}

    class MutatingWorkload(RegressionWorkload):
        def __init__(self, *args):
            super().__init__(*args)
            cache["vocabulary"] = "abc"

        def transform(self, example, rng, training):
            indices.append(float(example["index"]))
            return example

    crossbeam.train(make_toy_config(MutatingWorkload, steps=1), tmp_path)
    assert indices
    assert crossbeam.train(make_toy_config(MutatingWorkload, steps=2), tmp_path).step == 2


def test_string_that_the_code_reads_is_not_written_to_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "open-sesame")
    source = "import os\nKEY = os.environ['SERVICE_KEY']\nscale = lambda x: len(KEY)"
    crossbeam.train(load_config(tmp_path, source), tmp_path / "run")
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"open-sesame" in path.read_bytes()]


def test_crossbeam_is_not_user_code_even_in_a_source_checkout():
    user_code = UserCode([])
    assert not user_code.contains_class(crossbeam.Workload)
    assert not user_code.contains_function(crossbeam.train)
    assert user_code.contains_class(RegressionWorkload)
