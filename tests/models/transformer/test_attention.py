"""Attention dropout, and the example of an attention variant."""

import shutil

import numpy as np
import pytest
from flax import nnx
from support import ROOT
from support.runs import read_training_result
from support.tiny_configs import make_tiny_settings

import crossbeam
from crossbeam import InputError
from crossbeam.config import Model, override
from crossbeam.models.language_model import LanguageModel
from crossbeam.storage.run_directory import RunDirectory

ALIBI_PATH = ROOT / "examples/alibi.py"
TOKENS = np.arange(6)[None]


def create_model(attention_dropout):
    config = Model(layers=1, width=8, heads=2, attention_dropout=attention_dropout)
    return LanguageModel(config, 11, 6, nnx.Rngs(0))


def test_attention_dropout_is_random_in_training():
    model = create_model(attention_dropout=0.5)
    assert not np.array_equal(model(TOKENS), model(TOKENS))


def test_attention_dropout_is_disabled_in_evaluation():
    model = create_model(attention_dropout=0.5)
    model.eval()
    np.testing.assert_array_equal(model(TOKENS), create_model(attention_dropout=0.0)(TOKENS))


def test_alibi_example_is_short():
    assert len(ALIBI_PATH.read_text().splitlines()) <= 25


@pytest.fixture(scope="module")
def alibi_config(text):
    """The example on a three-dimensional mesh."""
    changes = {"checkpoint__every": 6, "mesh__fsdp": 2, "mesh__tensor": 2, "mesh__pipeline": 2}
    return override(crossbeam.get_config(ALIBI_PATH), make_tiny_settings(text, changes))


@pytest.fixture(scope="module")
def alibi_run(tmp_path_factory, alibi_config):
    return crossbeam.train(alibi_config, tmp_path_factory.mktemp("alibi"))


def test_custom_attention_resumes_bitwise(tmp_path, alibi_config, alibi_run):
    interrupted = RunDirectory(shutil.copytree(alibi_run.workdir, tmp_path / "interrupted"))
    interrupted.get_checkpoint_path(12).rmtree()
    interrupted.write_last_saved_step(6)
    crossbeam.train(alibi_config, interrupted.path)
    assert read_training_result(interrupted.path) == read_training_result(alibi_run.workdir)


def test_custom_attention_trains_its_own_weight(alibi_run):
    assert alibi_run.weights["stack/block/attention/log_slopes"][0, 0] != -0.5


def test_custom_attention_generates(alibi_run):
    assert alibi_run.predict("the ", max_tokens=5, temperature=0).startswith("the ")


def test_load_requires_the_config_of_a_custom_attention(alibi_run):
    with pytest.raises(InputError, match="model.attention.*Alibi.* is your own code"):
        crossbeam.load(alibi_run.workdir)
