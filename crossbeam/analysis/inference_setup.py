"""The `RunSetup` of a stored run on the local devices, which may not be those that trained it."""

import contextlib
from collections.abc import Sequence

import jax

from crossbeam import config as configs
from crossbeam.config import recipes
from crossbeam.errors import InputError
from crossbeam.experiment import code_fingerprint
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.runtime import device_mesh, xla_options
from crossbeam.runtime.device_mesh import MeshConfig
from crossbeam.runtime.xla_options import XlaConfig
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata, is_code_setting
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.workload import Workload


def create_setup(workload: Workload, run_directory: RunDirectory) -> RunSetup:
    """Returns a setup on the run's own mesh if the devices can form it, else a replicated one."""
    try:
        layout = device_mesh.create_layout(MeshConfig.from_config(workload.config))
        return RunSetup(workload, layout, run_directory.path)
    except InputError:
        return create_replicated_setup(workload, jax.devices())


def create_replicated_setup(workload: Workload, devices: Sequence[jax.Device]) -> RunSetup:
    """Returns a setup that ignores the run's `mesh` settings, with all weights on each device."""
    config = recipes.get_config(workload.config)
    config.mesh = configs.Mesh()
    return RunSetup(workload, device_mesh.create_layout(MeshConfig.from_config(config), devices))


def apply_xla_options(setup: RunSetup) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which every program compiles with the run's XLA options."""
    return xla_options.apply_to_all_programs(XlaConfig.from_config(setup.workload.config))


def has_different_code(setup: RunSetup, metadata: CheckpointMetadata) -> bool:
    """Returns whether the user code in `setup` adds to, or differs from, the checkpoint's."""
    trained_fields = {name for name, value in metadata.settings.items() if is_code_setting(value)}
    if configs.get_code_fields(setup.workload.config).keys() - trained_fields:
        return True
    return bool(code_fingerprint.find_changes(metadata.code_sources, setup.code_fingerprint))
