"""A cooldown that `train --branch_from` adds to a run with a constant schedule."""

import pytest
from support.branches import make_branch_config, train_parent
from support.processes import run_command
from support.runs import read_training_result

import crossbeam


@pytest.fixture(scope="module")
def directory(tmp_path_factory, text):
    """Contains the `branch`, and the `trapezoid` run that has its schedule from the start."""
    directory = tmp_path_factory.mktemp("cooldown")
    parent_workdir = train_parent(directory / "parent", text)
    trapezoid_config = make_branch_config(
        text, steps=10, optimizer__schedule="trapezoid", optimizer__cooldown=0.2
    )
    crossbeam.train(trapezoid_config, directory / "trapezoid")
    run_command(
        "train",
        f"--branch_from={parent_workdir}@8",
        f"--workdir={directory}/branch",
        "--config.steps=10",
        "--config.optimizer.schedule=trapezoid",
        "--config.optimizer.cooldown=0.2",
        devices=8,
    )
    return directory


@pytest.fixture(scope="module")
def comparison(directory):
    return crossbeam.compare(directory / "branch", directory / "trapezoid")


def test_branch_ends_in_the_state_of_the_trapezoid_run(directory):
    actual = read_training_result(directory / "branch")
    expected = read_training_result(directory / "trapezoid")
    assert actual[:2] == expected[:2]


def test_branch_curve_includes_the_parent_steps(comparison):
    branch_curve, trapezoid_curve = comparison.curves
    assert branch_curve["train/loss"].tolist() == trapezoid_curve["train/loss"].tolist()
    assert branch_curve["inherited"].eq(True).sum() == 8


def test_inherited_steps_are_plotted_as_a_dotted_line(comparison):
    lines = comparison.plot("train/loss", x="tokens").axes[0].lines
    assert [line.get_linestyle() for line in lines] == [":", "-", "-"]
