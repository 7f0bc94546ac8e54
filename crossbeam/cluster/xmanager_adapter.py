"""The only use of XManager's private API. tests/cluster/test_xmanager_adapter.py guards it.

XManager 0.8 lets a custom executor launch jobs, but a work unit keeps only the handles that its
Local, Vertex and Kubernetes executors return. There is no public way to give it any other handle.
"""

from collections.abc import Iterable

from xmanager.xm_local import handles
from xmanager.xm_local.experiment import LocalExperimentUnit


def attach_handles(
    work_unit: LocalExperimentUnit, execution_handles: Iterable[handles.ExecutionHandle]
) -> None:
    """Makes the unit's `get_status`, `wait_until_complete` and `stop` use `execution_handles`."""
    work_unit._non_local_execution_handles.extend(execution_handles)
