"""Fails if XManager changes the private attribute that the adapter uses."""

from unittest import mock

import pytest
from xmanager import xm
from xmanager.xm_local.experiment import LocalWorkUnit

from crossbeam.cluster import xmanager_adapter


@pytest.fixture
def handle():
    return mock.Mock()


@pytest.fixture
def work_unit(handle):
    work_unit = LocalWorkUnit(
        experiment=mock.Mock(),
        experiment_title="test",
        create_task=mock.Mock(),
        args={},
        role=xm.WorkUnitRole(),
        work_unit_id_predictor=mock.Mock(),
    )
    xmanager_adapter.attach_handles(work_unit, [handle])
    return work_unit


def test_work_unit_reports_status_of_attached_handle(work_unit, handle):
    assert work_unit.get_status() is handle.get_status.return_value


def test_work_unit_stops_attached_handle(work_unit, handle):
    work_unit.stop()
    handle.stop.assert_called_once_with()
