"""What a run inherits when `init_from` names another run, or that run's export."""

import numpy as np
import pytest
from support.datasets import write_table
from support.tiny_configs import (
    make_classifier_config,
    make_finetune_config,
    make_image_config,
    make_table_config,
    make_tiny_config,
)

import crossbeam
from crossbeam.workloads.image_classification import VitWorkload


@pytest.fixture(scope="module")
def classifier_run(tmp_path_factory):
    """An untrained classifier of "yes" and "no", whose export is in hf/ beside its workdir."""
    directory = tmp_path_factory.mktemp("classifier")
    path = write_table(directory / "a.csv", enumerate(["yes", "no"] * 5))
    run = crossbeam.train(make_classifier_config(path, steps=0, seed=1), directory / "run")
    run.export("hf", directory / "hf")
    return run


@pytest.mark.parametrize("source_name", ["run", "hf"])
@pytest.mark.parametrize(
    ("class_names", "is_reused"), [(["no", "YES"], True), (["cat", "dog"], False)]
)
def test_head_is_reused_only_for_same_class_names(
    tmp_path, classifier_run, source_name, class_names, is_reused
):
    source = classifier_run.workdir.parent / source_name
    path = write_table(tmp_path / "b.csv", enumerate(class_names * 5))
    config = make_finetune_config(
        source, path, workload="bert_classify", data__label="label", data__seq_len=16
    )
    run = crossbeam.train(config, tmp_path / "run")
    source_kernel = classifier_run.weights["classifier/kernel"]
    assert np.array_equal(run.weights["classifier/kernel"], source_kernel) == is_reused


def test_classifier_inherits_pretrained_body_and_logs_new_head(tmp_path, text, capsys):
    pretraining_config = make_table_config("bert_pretrain", tmp_path, data__train=text, steps=0)
    source_run = crossbeam.train(pretraining_config, tmp_path / "pretraining")
    config = crossbeam.get_config("bert_classify")
    config.init_from = source_run.workdir
    config.steps = 0
    config.data.seq_len = 16
    config.data.train = tmp_path / "table.csv"
    run = crossbeam.train(config, tmp_path / "classifier")
    assert "newly initialized: classifier/bias, classifier/kernel" in capsys.readouterr().err
    expected = source_run.weights["positions/embedding"]
    assert np.array_equal(run.weights["positions/embedding"], expected)


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, text):
    config = make_tiny_config(text, steps=0, model__lora_rank=2)
    return crossbeam.train(config, tmp_path_factory.mktemp("lora"))


@pytest.mark.parametrize(
    ("setting", "value"), [("model.lora_rank", 4), ("model.layers", 5), ("data.tokenizer", "other")]
)
def test_override_of_inherited_setting_is_rejected(tmp_path, text, lora_run, setting, value):
    config = make_finetune_config(lora_run.workdir, text, **{setting: value})
    with pytest.raises(crossbeam.InputError, match=f"remove the {setting} override"):
        crossbeam.train(config, tmp_path / "run")


class CustomVitWorkload(VitWorkload):
    pass


def test_run_of_custom_vit_workload_is_a_valid_source(tmp_path):
    source_config = make_image_config("vit", tmp_path, workload=CustomVitWorkload, steps=0, seed=1)
    source_run = crossbeam.train(source_config, tmp_path / "source")
    config = make_image_config(
        "vit", tmp_path, workload=CustomVitWorkload, steps=0, init_from=source_run.workdir
    )
    run = crossbeam.train(config, tmp_path / "run")
    assert np.array_equal(run.weights["patches/kernel"], source_run.weights["patches/kernel"])
