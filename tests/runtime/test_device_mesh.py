"""The arrangement of devices in a mesh, and the validation of mesh settings."""

import collections

import numpy as np
import pytest
from support.sharded_setups import create_validated_setup
from support.tiny_configs import make_tiny_config
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam.runtime import device_mesh

FakeDevice = collections.namedtuple("FakeDevice", "process_index id")


def test_most_communicating_axes_stay_within_one_host():
    devices = [FakeDevice(host, 2048 * host + index) for index in range(8) for host in range(4)]
    shape = device_mesh.resolve_mesh_shape(device_mesh.MeshConfig(fsdp=4, tensor=2, pipeline=2), 32)
    device_array = device_mesh.arrange_devices(shape, devices, "gpu")
    host_indexes = np.vectorize(lambda device: device.process_index)(device_array)
    assert list(shape)[2:] == ["fsdp", "expert", "context", "tensor"]
    assert (host_indexes == host_indexes[:, :, :1, :, :, :1]).all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_tiny_config(mesh__fsdp=3), "mesh.fsdp=3 is incompatible with 8 device.*2 or 4"),
        (make_tiny_config(mesh__tensor=4), "2 key heads are not divisible by mesh.tensor=4; use 2"),
        (make_tiny_config(mesh__pipeline=4, model__layers=6), "6 layers .* use 3 or 6"),
        (
            make_tiny_config(batch_size=24, microbatches=2),
            "8 devices x 2 microbatches; use 16 or 32",
        ),
        (make_tiny_config(mesh__rules=(("mlp", ("tenser",)),)), "did you mean tensor"),
        (make_tiny_config(mesh__rules=(("head", ("tensor",)),)), "did you mean heads"),
        (
            make_toy_config(mesh__tensor=2),
            "no axis of this model is sharded over the mesh axis tensor",
        ),
    ],
)
def test_invalid_mesh_is_rejected_with_valid_alternative(config, message):
    with pytest.raises(crossbeam.InputError, match=message):
        create_validated_setup(config, device_count=8)
