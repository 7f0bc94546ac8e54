"""Each command rejects a setting that it would ignore."""

import json

import pytest
from support.runs import read_training_result
from support.setting_changes import get_error_message
from support.setting_recorder import make_minimal_config
from support.tiny_configs import build_train_args, make_tiny_config

import crossbeam
from crossbeam import InputError, cli
from crossbeam.config import override


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["dpo.beta=5"], "dpo.beta=5.0 has no effect: it is read only by lm_dpo, not by resnet"),
        (["model.experts=8"], "model.experts=8 has no effect"),
        (["data.eval=other", "data.holdout=0.2"], "data.holdout=0.2 .* without data.eval"),
        (["microbatches=2", "device_batch=8"], "device_batch=8 has no effect"),
    ],
)
def test_train_rejects_an_unread_setting_and_writes_nothing(tmp_path, flags, message):
    images = make_minimal_config("resnet", tmp_path).data.train
    args = [f"--config.{flag}" for flag in [*flags, f"data.train={images}", "steps=0"]]
    with pytest.raises(InputError, match=message):
        cli.run_command(["train", "--config=resnet", f"--workdir={tmp_path}/run", *args])
    assert not (tmp_path / "run").exists()


UNREAD_FLAGS = {"dpo__beta": 5, "optimizer__momentum": 0.5}


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory, text):
    """A run that holds unread settings, as one from an earlier release may."""
    settings = {name.replace("__", "."): value for name, value in UNREAD_FLAGS.items()}
    config = override(make_tiny_config(text, steps=2), settings, explicit=False)
    return crossbeam.train(config, tmp_path_factory.mktemp("stored"), log_level="error")


def test_stored_run_with_unread_settings_resumes_with_or_without_them(stored_run, text):
    before = read_training_result(stored_run.workdir)
    for changes in (UNREAD_FLAGS, {}):
        crossbeam.train(make_tiny_config(text, steps=2, **changes), stored_run.workdir)
    assert read_training_result(stored_run.workdir) == before
    assert not get_error_message(crossbeam.get_config(stored_run.config))
    with pytest.raises(InputError, match="dpo.beta=6.0 has no effect"):
        crossbeam.train(make_tiny_config(text, steps=2, dpo__beta=6), stored_run.workdir)


@pytest.mark.parametrize(
    ("args", "flag"),
    [
        (["eval"], "data.crop=0.5"),
        (["eval"], "optimizer.lr=0.5"),
        (["eval", "--tasks=absent"], "data.eval=other"),
        (["predict", "--input=a"], "data.eval=other"),
        (["predict", "--input=a"], "seed=3"),
        (["export", "--format=stablehlo", "--out=model"], "precision=bfloat16"),
    ],
)
def test_command_on_a_run_rejects_a_setting_that_it_ignores(
    stored_run, tmp_path, monkeypatch, args, flag
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"{flag} has no effect"):
        cli.run_command([*args, f"--workdir={stored_run.workdir}", f"--config.{flag}"])


def test_eval_accepts_the_flags_that_the_run_was_trained_with(stored_run, text, capsys):
    _, *flags = build_train_args(stored_run.workdir, text, steps=2, **UNREAD_FLAGS)
    cli.run_command(["eval", *flags, "--json"])
    assert json.loads(capsys.readouterr().out)["step"] == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit", "--accelerator=h100", "--quick", "--config.data.crop=0.5"], "data.crop=0.5"),
        (["prepare", "--config.kernels=grouped_matmul=reference"], "grouped_matmul=reference"),
        (["prepare", "--config.data.crop=0.5"], "data.crop=0.5"),
        (["launch", "--dry_run", "--sweep=dpo.beta=0.1,5"], "dpo.beta=5.0"),
        (["launch", "--dry_run", "--sweep=optimizer.power=2,3"], "optimizer.power=3.0"),
        (["launch", "--dry_run", "--hours=2"], "--hours=2.0"),
        (["launch", "--dry_run", "--backend=slurm", "--spot"], "--spot=True"),
        (["train", "--config.steps=0", "--json"], "--json"),
    ],
)
def test_other_commands_reject_what_they_would_ignore(tmp_path, text, args, message):
    workdir = [f"--workdir={tmp_path}/run"] if args[0] in ("launch", "train") else []
    with pytest.raises(InputError, match=f"{message} has no effect"):
        cli.run_command([*args, "--config=lm_tiny", f"--config.data.train={text}", *workdir])


def test_sweep_passes_a_shared_flag_to_the_units_that_read_it(tmp_path, text, capsys):
    flag = "--config.optimizer.momentum=0.5"
    args = ["--config=lm_tiny", f"--config.data.train={text}", f"--workdir={tmp_path}/run", flag]
    cli.run_command(["launch", *args, "--sweep=optimizer.name=adamw,muon", "--dry_run", "--json"])
    units = json.loads(capsys.readouterr().out)["units"]
    assert [flag in unit["flags"] for unit in units] == [False, True]
