"""The built-in workloads, with a module for each task.

`resolve_workload` starts or resumes a run's workload, and `create_workload` reopens a stored one.
"""

from crossbeam.workloads.registry import create_workload
from crossbeam.workloads.resolution import resolve_workload

__all__ = ["create_workload", "resolve_workload"]
