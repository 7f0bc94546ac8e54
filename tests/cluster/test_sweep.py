import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.launches import plan_launch

from crossbeam.cluster import sweep


@given(st.lists(st.text(st.characters(exclude_characters="'")), min_size=1, max_size=4))
def test_split_values_inverts_quoting_and_joining(values):
    assert sweep.split_values(",".join(f"'{value}'" for value in values)) == values


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module")
def units(workdir, text):
    return plan_launch(workdir, text, "--sweep=optimizer.lr=1e-3,3e-3", "--sweep=seed=0,1")["units"]


def test_sweep_is_the_cartesian_product_of_its_flags(units, workdir):
    assert len(units) == 4
    assert units[1]["workdir"] == f"{workdir}/optimizer.lr=0.001,seed=1"
    assert units[1]["flags"][-2:] == ["--config.optimizer.lr=1e-3", "--config.seed=1"]


def test_unit_workdirs_ignore_order_and_spelling_of_values(units, workdir, text):
    plan = plan_launch(workdir, text, "--sweep=seed=1,0", "--sweep=optimizer.lr=0.003,0.001")
    assert {unit["workdir"] for unit in plan["units"]} == {unit["workdir"] for unit in units}


def test_dry_run_writes_nothing(units, workdir):
    assert not list(workdir.iterdir())
