import json
import signal

import numpy as np
import pytest
from support import ROOT
from support.processes import finish_hosts, finish_process, run_command, start_command, start_hosts
from support.runs import read_metrics, read_training_result, wait_for_step
from support.synthesis_runs import create_built_in_policy_run
from support.tiny_configs import build_config_flags, make_synthesis_config

import crossbeam
from crossbeam.synthesis.string_language import StringLanguage

TASKS_PATH = ROOT / "benchmarks/synthesis_tasks.json"


@pytest.fixture(scope="module")
def policy_run(tmp_path_factory):
    return create_built_in_policy_run(tmp_path_factory.mktemp("policy"), 1000, "policy")


def test_built_in_policy_solves_more_tasks_than_enumeration(policy_run):
    metrics = policy_run.evaluate(TASKS_PATH)
    assert metrics["eval/tasks"] == 64
    assert len(metrics["eval/programs"]) == metrics["eval/solved"]
    assert metrics["eval/candidates"] < 1000
    flags = ["--config.search.method=enumeration", f"--config.data.eval={TASKS_PATH}"]
    stdout, _ = run_command("eval", f"--workdir={policy_run.workdir}", "--json", *flags)
    assert metrics["eval/solved"] > json.loads(stdout)["eval/solved"] + 10


def test_predict_prints_the_formula_and_the_completed_table(policy_run, tmp_path):
    path = tmp_path / "staff.csv"
    rows = (
        "Full name;Given\nAda King;Ada\nRobert Li;Robert\nJo March;Jo\nEnid Bly;\nZed\nMae West\n"
    )
    path.write_text("Staff;\n" + rows, "utf-8-sig")
    stdout, stderr = run_command("predict", f"--workdir={policy_run.workdir}", f"--input={path}")
    formula_line, _, *lines = stdout.splitlines()
    formula = formula_line.removeprefix("formula: ")
    assert StringLanguage().evaluate_program(formula, {"Full_name": "Ian Fox"}) == "Ian"
    assert lines[-3:] == ["Enid Bly,Enid", "Zed,", "Mae West,Mae"]
    assert "the first is 'Zed'" in stderr


@pytest.mark.slow
def test_resume_after_sigkill_and_two_hosts_both_match_an_uninterrupted_run(tmp_path):
    """The two checks share a test so that the reference run is trained on only one worker."""
    flags = build_config_flags("synthesis", make_synthesis_config(steps=30, checkpoint__every=4))
    run_command("train", f"--workdir={tmp_path}/reference", *flags)

    process = start_command("train", f"--workdir={tmp_path}/killed", *flags)
    wait_for_step(tmp_path / "killed", 10, process)
    process.kill()
    finish_process(process, -signal.SIGKILL)
    run_command("train", f"--workdir={tmp_path}/killed", *flags)
    assert read_training_result(tmp_path / "killed") == read_training_result(tmp_path / "reference")

    finish_hosts(start_hosts("train", f"--workdir={tmp_path}/two_hosts", *flags))
    rows = read_metrics(tmp_path / "two_hosts")
    losses = [row["train/loss"] for row in rows]
    expected_first_loss = read_metrics(tmp_path / "reference")[0]["train/loss"]
    assert losses[0] == pytest.approx(expected_first_loss, rel=1e-4)
    assert np.mean(losses[-8:]) < 0.9 * np.mean(losses[:8])
    one_host_metrics = crossbeam.load(tmp_path / "two_hosts").evaluate()
    for name in "eval/tasks", "eval/solved", "eval/candidates":
        assert one_host_metrics[name] == rows[-1][name]
