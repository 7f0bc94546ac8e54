"""A LoRA run stores its frozen base once, in the compute dtype, apart from its checkpoints."""

import shutil

import pytest
from support.post_training import resume_from_step
from support.runs import read_training_result
from support.tiny_configs import make_finetune_config
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam.analysis import inspection
from crossbeam.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def lora_config(tmp_path_factory, text):
    source = write_llama_checkpoint(tmp_path_factory.mktemp("lora") / "source")
    return make_finetune_config(
        source, text, steps=4, checkpoint__every=2, model__lora_rank=2, precision="bfloat16"
    )


@pytest.fixture(scope="module")
def lora_run(lora_config, tmp_path_factory):
    """The pretrained model is deleted after training, so the run must not need it again."""
    run = crossbeam.train(lora_config, tmp_path_factory.mktemp("lora_run"))
    shutil.rmtree(lora_config.init_from)
    return run


def test_base_is_bfloat16_and_adapters_are_float32(lora_run):
    assert lora_run.weights["stack/block/up/kernel"].dtype == "bfloat16"
    assert lora_run.weights["stack/block/up/lora_a"].dtype == "float32"


def test_checkpoint_holds_only_the_adapters(lora_run):
    checksums = RunDirectory(lora_run.workdir).read_latest_metadata().array_checksums
    assert all("/lora_" in path for path in checksums["weights"])
    assert not any("kernel" in path for path in checksums["training"])


def test_resume_from_the_stored_base_is_bitwise_exact(lora_config, lora_run, tmp_path):
    resumed_workdir = resume_from_step(lora_config, lora_run.workdir, tmp_path / "resumed", 2)
    assert read_training_result(resumed_workdir) == read_training_result(lora_run.workdir)


def test_export_merges_the_stored_base(lora_run, tmp_path):
    assert lora_run.export("hf", tmp_path / "hf") < 1e-4


def test_corrupt_base_fails_verification_of_every_checkpoint(lora_run, tmp_path):
    workdir = shutil.copytree(lora_run.workdir, tmp_path / "copy")
    (base_directory,) = (workdir / "base").iterdir()
    max(base_directory.rglob("d/*"), key=lambda path: path.stat().st_size).unlink()
    assert list(inspection.verify_run(workdir)) == [2, 4]
