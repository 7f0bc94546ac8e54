"""Runs that continue from another run's checkpoint, with `branch_from`."""

import shutil

import pytest
from support.branches import make_branch_config, train_parent
from support.runs import read_directory_contents, read_metrics, read_training_result

import crossbeam
from crossbeam import InputError
from crossbeam.analysis.inspection import describe_run


@pytest.fixture(scope="module")
def parent_workdir(tmp_path_factory, text):
    return train_parent(tmp_path_factory.mktemp("parent"), text)


@pytest.fixture(scope="module")
def initial_parent_contents(parent_workdir):
    return read_directory_contents(parent_workdir)


@pytest.fixture(scope="module")
def branch_workdir(tmp_path_factory, text, parent_workdir, initial_parent_contents):
    """A branch from step 4 that changes no setting. It starts after the parent has been read."""
    workdir = tmp_path_factory.mktemp("branch")
    crossbeam.train(make_branch_config(text), workdir, branch_from=f"{parent_workdir}@4")
    return workdir


@pytest.fixture(scope="module")
def mixture_branch(tmp_path_factory, text, parent_workdir):
    """A branch from step 8 that draws three quarters of its examples from a new source."""
    directory = tmp_path_factory.mktemp("mixture")
    code_path = directory / "code.txt"
    code_path.write_text("def f(): pass\n" * 99)
    config = make_branch_config(f"{text},{code_path}", data__weights=(1, 3))
    return crossbeam.train(config, directory / "run", branch_from=f"{parent_workdir}@8")


def test_keep_every_protects_branch_points_from_pruning(parent_workdir):
    assert describe_run(parent_workdir)["checkpoints"] == [4, 8, 12]


def test_resume_without_keep_every_inherits_it(parent_workdir, text, tmp_path):
    workdir = shutil.copytree(parent_workdir, tmp_path / "run")
    crossbeam.train(make_branch_config(text, steps=17), workdir)
    assert describe_run(workdir)["checkpoints"] == [4, 8, 12, 16, 17]


def test_unchanged_branch_ends_in_the_parent_state(branch_workdir, parent_workdir):
    assert read_training_result(branch_workdir)[:2] == read_training_result(parent_workdir)[:2]


def test_branch_does_not_write_to_its_parent(
    branch_workdir, parent_workdir, initial_parent_contents
):
    assert read_directory_contents(parent_workdir) == initial_parent_contents


def test_branch_records_and_saves_its_first_step(branch_workdir):
    description = describe_run(branch_workdir)
    assert description["parent"]["step"] == 4
    assert description["checkpoints"][0] == 4


def test_resume_rejects_another_branch_point(branch_workdir, parent_workdir, text):
    with pytest.raises(InputError, match="not a branch of"):
        crossbeam.train(make_branch_config(text), branch_workdir, branch_from=f"{parent_workdir}@8")


def test_branch_rejects_another_seed(parent_workdir, text, tmp_path):
    config = make_branch_config(text, seed=1)
    with pytest.raises(InputError, match="seed 0 -> 1"):
        crossbeam.train(config, tmp_path, branch_from=f"{parent_workdir}@8")


def test_branch_draws_from_an_appended_source(mixture_branch):
    examples = mixture_branch.batch(9, readable=True)
    assert sum("(" in example or "pass" in example for example in examples) == 6


def test_mixture_logs_the_tokens_and_epochs_of_each_source(mixture_branch):
    last_row = read_metrics(mixture_branch.workdir)[-1]
    assert last_row["data/prose.txt/tokens"] == (64 + 8) * 16
    assert last_row["data/code.txt/tokens"] == 24 * 16
    assert last_row["data/code.txt/epochs"] == 24 / len(mixture_branch.workload.mixture()[1])
