"""A real Kubernetes API server, Job controller and scheduler on loopback.

There is no kubelet, so a test runs a pod's command itself, and then sets the pod's status.
"""

import contextlib
import json
import subprocess

from support.processes import find_free_port, generate_private_key, manage_servers, wait_until

# The fraction of a node's memory that GKE reserves in each range, as (from GiB, to GiB, fraction).
GKE_MEMORY_RESERVATION = [
    (0, 4, 0.25),
    (4, 8, 0.2),
    (8, 16, 0.1),
    (16, 128, 0.06),
    (128, 10**4, 0.02),
]


def run_kubectl(*args, manifest=None):
    """Returns kubectl's stdout, which is empty if it failed."""
    stdin = json.dumps(manifest) if manifest else None
    return subprocess.run(["kubectl", *args], input=stdin, capture_output=True, text=True).stdout


def create_objects(*items):
    manifest = {"apiVersion": "v1", "kind": "List", "items": items}
    assert run_kubectl("create", "-f", "-", manifest=manifest)


def list_pods():
    return json.loads(run_kubectl("get", "pods", "-o", "json"))["items"]


def wait_for_pending_pods(count):
    """Waits until exactly `count` pods are pending and not being deleted, and returns them."""

    def list_pending_pods():
        return [
            pod
            for pod in list_pods()
            if pod["status"]["phase"] == "Pending" and "deletionTimestamp" not in pod["metadata"]
        ]

    wait_until(lambda: len(list_pending_pods()) == count, timeout=60)
    return list_pending_pods()


def get_container(pod):
    (container,) = pod["spec"]["containers"]
    return container


def get_declared_environment(pod):
    """Returns the container's environment. Only the completion index has no literal value."""
    index = pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]
    return {entry["name"]: entry.get("value", index) for entry in get_container(pod)["env"]}


def get_loopback_environment(pod, port):
    """Returns the container's environment, with loopback in place of the coordinator's DNS name."""
    return get_declared_environment(pod) | {"CROSSBEAM_COORDINATOR": f"127.0.0.1:{port}"}


def mark_pod_exited(pod, exit_status):
    """Sets the status that a kubelet would report after the pod's container exited."""
    container_status = {
        "name": "train",
        "image": "image",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": {"terminated": {"exitCode": exit_status}},
    }
    phase = "Failed" if exit_status else "Succeeded"
    patch = json.dumps({"status": {"phase": phase, "containerStatuses": [container_status]}})
    assert run_kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)


def build_node(name, cpu_count, ram_gib, gke_labels, chip_counts):
    """Returns the manifest of a ready GKE node. `chip_counts` is by resource name."""
    reserved_gib = sum(
        fraction * max(0, min(ram_gib, high) - low)
        for low, high, fraction in GKE_MEMORY_RESERVATION
    )
    # The system pods on every node take about another 0.8 CPUs and 1 GiB.
    allocatable = {
        "cpu": f"{cpu_count - 0.8:.1f}",
        "memory": f"{int((ram_gib - reserved_gib - 1) * 1024)}Mi",
        "pods": "10",
        **chip_counts,
    }
    labels = {f"cloud.google.com/gke-{key}": value for key, value in gke_labels.items()}
    taints = [{"key": key, "value": "present", "effect": "NoSchedule"} for key in chip_counts]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": taints},
        "status": {
            "capacity": allocatable,
            "allocatable": allocatable,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


@contextlib.contextmanager
def run_control_plane(directory, monkeypatch):
    """Runs a cluster with no nodes and a ReadWriteMany claim `claim`, and points kubectl at it."""
    api_port = find_free_port()
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    (directory / "key").write_text(generate_private_key())
    (directory / "tokens").write_text("token,admin,1,system:masters\n")
    (directory / "config").write_text(json.dumps(_build_kubeconfig(api_port)))
    monkeypatch.setenv("KUBECONFIG", str(directory / "config"))
    with manage_servers(directory) as start_server:
        start_server(
            "etcd",
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls=http://127.0.0.1:{find_free_port()}",
        )
        start_server(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            f"--secure-port={api_port}",
            f"--cert-dir={directory}",
            f"--token-auth-file={directory}/tokens",
            f"--service-account-key-file={directory}/key",
            f"--service-account-signing-key-file={directory}/key",
            "--service-account-issuer=test",
            "--advertise-address=127.0.0.1",
            "--bind-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_until(lambda: run_kubectl("get", "--raw=/readyz") == "ok")
        flags = [f"--kubeconfig={directory}/config", "--secure-port=0", "--leader-elect=false"]
        controllers = "--controllers=job,serviceaccount,garbagecollector"
        start_server("kube-controller-manager", controllers, *flags)
        start_server("kube-scheduler", *flags)
        _create_bound_claim()
        wait_until(lambda: run_kubectl("get", "serviceaccount", "default"))
        yield


def _build_kubeconfig(api_port):
    cluster = {"server": f"https://127.0.0.1:{api_port}", "insecure-skip-tls-verify": True}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }


def _create_bound_claim():
    shared_spec = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "disk"},
        "spec": shared_spec | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/x"}},
    }
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "claim", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": shared_spec | {"volumeName": "disk", "resources": {"requests": {"storage": "1Gi"}}},
    }
    create_objects(volume, claim)
