import shutil

import pytest
from support.kubernetes_cluster import run_control_plane


@pytest.fixture
def kubernetes_cluster(tmp_path_factory, monkeypatch):
    if not shutil.which("kube-apiserver"):
        pytest.skip("needs conda-forge's kubernetes-server, kubernetes-client and etcd")
    with run_control_plane(tmp_path_factory.mktemp("k8s"), monkeypatch):
        yield
