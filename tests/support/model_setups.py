"""Builds run setups without reading data, and loads the parts that the examples define."""

import runpy

import jax
import numpy as np

from crossbeam import workloads
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.runtime import device_mesh
from support import ROOT


def create_layout(config, device_count=1):
    """Returns the layout of `config` on the first `device_count` devices."""
    mesh_config = device_mesh.MeshConfig.from_config(config)
    return device_mesh.create_layout(mesh_config, jax.devices()[:device_count])


def create_setup(config, device_count=1):
    """Returns the `RunSetup` of a new run of `config`. The data files need not exist."""
    workload = workloads.resolve_workload(config, reads_data=False)
    return RunSetup(workload, create_layout(workload.config, device_count))


def initialize_weights(setup):
    """Returns the run's initial weights, as NumPy arrays by path."""
    state = setup.state_factory.create_initializer()(setup.derive_key_data("weights"))
    return jax.device_get(state.weights)


def load_example_class(file_stem, class_name):
    """Returns a class that examples/`file_stem`.py defines."""
    return runpy.run_path(ROOT / f"examples/{file_stem}.py")[class_name]


def sample_normal(*shape, seed=0):
    """Returns standard normal float32 values."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
