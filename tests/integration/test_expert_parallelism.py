"""A mixture of experts trains on every mesh as it does in a process with one device."""

import numpy as np
import pytest
from support.moe_runs import MOE_SETTINGS, assert_same_metrics, write_documents
from support.processes import finish_hosts, run_command, start_hosts
from support.tiny_configs import build_train_args, make_tiny_config

import crossbeam


@pytest.fixture(scope="module")
def documents(tmp_path_factory, text):
    return write_documents(tmp_path_factory.mktemp("documents") / "lines.csv", text)


@pytest.fixture(scope="module")
def single_device_workdir(tmp_path_factory, documents):
    workdir = tmp_path_factory.mktemp("single_device")
    run_command(*build_train_args(workdir, documents, checkpoint__keep_every=3, **MOE_SETTINGS))
    return workdir


@pytest.mark.parametrize(
    "changes",
    [
        {"mesh__expert": 2, "mesh__context": 2, "mesh__tensor": 2, "microbatches": 2},
        {"mesh__expert": 2, "mesh__context": 2, "mesh__pipeline": 2, "remat": "selective"},
        {"mesh__context": 4, "mesh__fsdp": 2, "scan": True},
    ],
    ids=str,
)
def test_mixed_mesh_matches_single_device(tmp_path, documents, single_device_workdir, changes):
    crossbeam.train(make_tiny_config(documents, **MOE_SETTINGS | changes), tmp_path)
    assert_same_metrics(tmp_path, single_device_workdir)


def test_checkpoint_continues_on_six_devices_in_two_processes(
    tmp_path, documents, single_device_workdir
):
    args = build_train_args(tmp_path, documents, mesh__expert=3, mesh__context=2, **MOE_SETTINGS)
    finish_hosts(start_hosts(*args, f"--branch_from={single_device_workdir}@3", devices=3))
    assert_same_metrics(tmp_path, single_device_workdir)
    router_bias = crossbeam.load(tmp_path).weights["stack/block/router/balance"]
    assert np.abs(router_bias).max() > 0.01
