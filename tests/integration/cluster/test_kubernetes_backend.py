"""Launches against a real Kubernetes API server, Job controller and scheduler."""

import json
import os
import subprocess
import sys
import time

import pytest
from support import ROOT
from support.google_machines import MACHINES
from support.kubernetes_cluster import (
    build_node,
    create_objects,
    get_container,
    get_declared_environment,
    get_loopback_environment,
    list_pods,
    mark_pod_exited,
    run_kubectl,
    wait_for_pending_pods,
)
from support.launches import get_unit_states
from support.processes import find_free_port, finish_hosts, run_command, start_hosts, wait_until
from support.runs import read_training_result
from support.tiny_configs import build_toy_train_args

from crossbeam import InputError, cli
from crossbeam.cluster.unit_status import describe_units

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("kubernetes_cluster")]

LOCAL_QUEUE_DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "localqueues.kueue.x-k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved"},
    },
    "spec": {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "localqueues", "kind": "LocalQueue"},
        "versions": [
            {
                "name": "v1beta1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object"}},
            }
        ],
    },
}
LOCAL_QUEUE = {
    "apiVersion": "kueue.x-k8s.io/v1beta1",
    "kind": "LocalQueue",
    "metadata": {"name": "team"},
}


def launch_toy_job(volume_path, *flags):
    """Launches a toy workload, whose config file and workdir are on a volume at `volume_path`."""
    config_path = volume_path / "recipe.py"
    if not config_path.exists():
        build_toy_train_args(volume_path, "AugmentedWorkload")  # This writes the config file.
    backend_flags = ["--backend=kubernetes", "--image=image", f"--volume=claim:{volume_path}"]
    cli.run_command(["launch", f"--config={config_path}", *backend_flags, *flags])


def start_pod(command, env, **popen_options):
    """Runs a container's `command` on this machine, with this Python."""
    env = os.environ | env | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.Popen([sys.executable, *command[1:]], env=env, **popen_options)


def build_gke_node(name, machine, chip_count):
    if machine.is_tpu:
        labels = {
            "tpu-accelerator": machine.gke_label,
            "tpu-topology": machine.vertex_type_or_topology,
        }
        chip_counts = {"google.com/tpu": chip_count}
    else:
        labels = {"accelerator": machine.gke_label}
        chip_counts = {"nvidia.com/gpu": chip_count}
    return build_node(name, machine.cpu_count, machine.ram_gib, labels, chip_counts)


def wait_for_pod_on_node(node_name):
    wait_until(
        lambda: any(pod["spec"].get("nodeName") == node_name for pod in list_pods()), timeout=30
    )


def test_job_of_every_accelerator_is_scheduled_on_its_machine_type(tmp_path):
    for accelerator, machine in MACHINES.items():
        name = accelerator.replace("_", "-").replace(":", "-")
        create_objects(build_gke_node(name, machine, chip_count=accelerator.partition(":")[2]))
        launch_toy_job(tmp_path, f"--workdir={tmp_path}/{name}", f"--accelerator={accelerator}")
        wait_for_pod_on_node(name)  # Every other node is occupied, so the job must fit on this one.
    for pod in list_pods():
        assert pod["metadata"]["name"].startswith(f"cb-{pod['spec']['nodeName']}-")


def assert_dns_would_resolve_coordinator(pods):
    """Checks that a headless Service selects `pods`, and that their coordinator is pod 0."""
    service_name = pods[0]["spec"]["subdomain"]
    service_spec = json.loads(run_kubectl("get", "service", service_name, "-o", "json"))["spec"]
    assert service_spec["clusterIP"] == "None"
    dns_names = {f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in pods}
    for pod in pods:
        assert service_spec["selector"].items() <= pod["metadata"]["labels"].items()
        coordinator_host, _ = get_declared_environment(pod)["CROSSBEAM_COORDINATOR"].split(":")
        assert coordinator_host in dns_names
        assert "-0." in coordinator_host


def test_two_pods_match_direct_run_after_one_is_preempted(tmp_path, capsys):
    flags = [f"--workdir={tmp_path}/run", "--hosts=2"]
    launch_toy_job(tmp_path, *flags)
    mark_pod_exited(wait_for_pending_pods(2)[1], 75)
    launch_toy_job(tmp_path, *flags)
    assert "queued, so not resubmitted" in capsys.readouterr().err
    pods = wait_for_pending_pods(2)
    assert_dns_would_resolve_coordinator(pods)

    (tmp_path / "recipe.py").rename(tmp_path / "moved.py")  # The pods have only the snapshot.
    supervisors = []
    for pod in pods:
        _, port = get_declared_environment(pod)["CROSSBEAM_COORDINATOR"].split(":")
        env = get_loopback_environment(pod, port)
        command = get_container(pod)["command"]
        supervisors.append(start_pod(command, env, stderr=subprocess.PIPE, text=True))
    finish_hosts(supervisors)

    direct_directory = tmp_path / "direct"
    direct_directory.mkdir()
    finish_hosts(start_hosts(*build_toy_train_args(direct_directory, "AugmentedWorkload")))
    assert read_training_result(tmp_path / "run") == read_training_result(direct_directory / "run")


def test_exit_status_2_fails_the_job_until_it_is_relaunched(tmp_path):
    workdir = tmp_path / "run"
    launch_toy_job(tmp_path, f"--workdir={workdir}")
    mark_pod_exited(wait_for_pending_pods(1)[0], 2)
    wait_until(lambda: get_unit_states(workdir) == ["failed"], timeout=30)
    launch_toy_job(tmp_path, f"--workdir={workdir}")
    assert get_unit_states(workdir) == ["queued"]


def build_gpu_node(index):
    return build_node(f"n{index}", 4, 16, gke_labels={}, chip_counts={"nvidia.com/gpu": "1"})


def bind_pod(pod_name, node_name):
    metadata = {"name": pod_name}
    target = {"name": node_name}
    create_objects({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target})


class FakeKubelet:
    """Runs the scheduled pods of GPU jobs on this machine's CPU, and reports their exits."""

    def __init__(self, job_names):
        self.coordinator_ports = {name: find_free_port() for name in job_names}
        self.processes = {}
        self.exit_statuses = []

    def sync_pods(self):
        for pod in list_pods():
            if not pod["spec"].get("nodeName"):
                continue
            process = self.processes.get(pod["metadata"]["name"])
            if process is None:
                self.processes[pod["metadata"]["name"]] = self._start_pod(pod)
            elif pod["status"]["phase"] == "Pending" and process.poll() is not None:
                self._report_exit(pod, process.returncode)

    def _start_pod(self, pod):
        env = get_loopback_environment(pod, self.coordinator_ports[pod["spec"]["subdomain"]])
        # The first pods cannot succeed, so they get a short rendezvous timeout.
        env["CROSSBEAM_GATHER_SECONDS"] = "30" if self.exit_statuses else "2"
        env["JAX_NUM_CPU_DEVICES"] = "1"
        *command, job_json = get_container(pod)["command"]
        return start_pod([*command, job_json.replace("cuda,cpu", "cpu")], env)

    def _report_exit(self, pod, exit_status):
        mark_pod_exited(pod, exit_status)
        assert exit_status in (0, 75)
        if not self.exit_statuses:
            create_objects(build_gpu_node(2))  # The third node appears after the first timeout.
        self.exit_statuses.append(exit_status)


def test_two_deadlocked_jobs_release_their_nodes_and_both_finish(tmp_path):
    """Two jobs need two nodes each. They start with one each, and a third is added later."""
    flags = ["--hosts=2", "--accelerator=t4", "--cpu_per_accelerator=2", "--ram_per_accelerator=4"]
    flags += ["--node_selector=", "--config.precision=float32"]
    for name in "a", "b":
        launch_toy_job(tmp_path, f"--workdir={tmp_path}/{name}", *flags)
    pod_name_by_job = {
        pod["spec"]["subdomain"]: pod["metadata"]["name"] for pod in wait_for_pending_pods(4)
    }
    wait_until(lambda: "Unschedulable" in describe_units(tmp_path / "a")[0]["reason"])
    for index, pod_name in enumerate(pod_name_by_job.values()):
        bind_pod(pod_name, f"n{index}")
    create_objects(build_gpu_node(0), build_gpu_node(1))
    kubelet = FakeKubelet(pod_name_by_job)

    def sync_and_check_completion():
        kubelet.sync_pods()
        time.sleep(0.5)
        return kubelet.exit_statuses.count(0) == 4

    try:
        wait_until(sync_and_check_completion, timeout=240)
    finally:
        for process in kubelet.processes.values():
            process.terminate()
    assert set(kubelet.exit_statuses) == {0, 75}
    assert read_training_result(tmp_path / "a") == read_training_result(tmp_path / "b")
    log, _ = run_command("logs", f"--workdir={tmp_path}/a")
    assert "Finished" in log


def test_job_is_suspended_for_kueue_once_its_queue_exists(tmp_path):
    flags = [f"--workdir={tmp_path}/run", "--queue=team", "--node_selector=pool=big"]
    with pytest.raises(InputError, match="localqueues"):
        launch_toy_job(tmp_path, *flags)
    create_objects(LOCAL_QUEUE_DEFINITION)
    wait_until(lambda: run_kubectl("create", "-f", "-", manifest=LOCAL_QUEUE), timeout=30)

    launch_toy_job(tmp_path, *flags)
    jobs_json = run_kubectl("get", "jobs", "-l", "kueue.x-k8s.io/queue-name=team", "-o", "json")
    (job,) = json.loads(jobs_json)["items"]
    assert job["spec"]["template"]["spec"]["nodeSelector"] == {"pool": "big"}
    assert not list_pods()
    assert "queue to admit" in describe_units(tmp_path / "run")[0]["reason"]
