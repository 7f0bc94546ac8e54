"""Builds the image on a base from debootstrap, pushes it to a loopback registry, and runs it."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from support.kubernetes_cluster import (
    get_container,
    get_loopback_environment,
    mark_pod_exited,
    wait_for_pending_pods,
)
from support.processes import (
    find_free_port,
    finish_process,
    manage_servers,
    run_command,
    start_command,
)
from support.runs import read_training_result, wait_for_step
from support.sample_project import write_project

pytestmark = [pytest.mark.image, pytest.mark.usefixtures("default_xla_flags")]


def run_buildah(*args):
    return subprocess.check_output(["buildah", *map(str, args)], text=True).strip()


def configure_buildah(directory, registry_host, monkeypatch):
    """Keeps buildah's storage in `directory`, and lets it push to `registry_host` without TLS."""
    (directory / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{registry_host}"\ninsecure = true\n'
    )
    (directory / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{directory}/graph"\nrunroot = "{directory}/run"\n'
    )
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(directory / "registries.conf"))
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(directory / "storage.conf"))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")


def build_base_image(image):
    """Builds a minimal Debian image with this machine's Python."""
    container = run_buildah("from", "scratch")
    root = run_buildah("mount", container)
    packages = "--include=python3-venv,ca-certificates"
    subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
    # As in the official images, Python has the version for which the packages were pinned.
    shutil.copytree(sys.base_prefix, f"{root}/opt/python", symlinks=True)
    python = "/opt/python/bin/python3"
    subprocess.run(["chroot", root, python, "-m", "venv", "/usr/local"], check=True)
    # pip in the image reaches the package index with this machine's certificates.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", f"{root}/etc/ssl/certs")
    run_buildah(
        "config",
        "--env=PIP_CERT=/etc/ssl/certs/ca-certificates.crt",
        "--env=PATH=/usr/local/bin:/usr/bin:/bin",
        container,
    )
    run_buildah("commit", "--rm", container, image)


@pytest.fixture
def registry_host(tmp_path_factory, monkeypatch):
    """The address of a loopback registry. The image `localhost/base` exists meanwhile."""
    if os.geteuid() or not all(map(shutil.which, ["buildah", "debootstrap", "docker-registry"])):
        pytest.skip("needs root, and Debian's buildah, debootstrap and docker-registry")
    directory = tmp_path_factory.mktemp("images")
    host = f"127.0.0.1:{find_free_port()}"
    registry_config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": f"{directory}/blobs"}},
        "http": {"addr": host},
    }
    (directory / "registry.yml").write_text(json.dumps(registry_config))
    configure_buildah(directory, host, monkeypatch)
    build_base_image("localhost/base")
    with manage_servers(directory) as start_server:
        start_server("docker-registry", "serve", directory / "registry.yml")
        yield host
    run_buildah("rm", "--all")
    run_buildah("rmi", "--all", "--force")
    shutil.rmtree(directory / "blobs")


def start_container(pod, volume_path):
    """Runs the pod's command in the pod's image, as a kubelet would."""
    container = get_container(pod)
    env = get_loopback_environment(pod, find_free_port())
    options = [f"--volume={volume_path}:{volume_path}"]
    options += [f"--env={name}={value}" for name, value in env.items()]
    container_name = run_buildah("from", container["image"])
    return subprocess.Popen(
        ["buildah", "run", *options, container_name, "--", *container["command"]]
    )


def test_deleted_project_runs_in_built_image_and_matches_direct_run(
    registry_host, kubernetes_cluster, tmp_path
):
    root = write_project(tmp_path / "lab")
    volume_path = tmp_path / "volume"
    config_flag = "--config=configs/exp.py"
    run_command(
        "train", config_flag, f"--workdir={volume_path}/direct", "--config.seed=1", cwd=root
    )
    args = [
        "launch",
        config_flag,
        "--backend=kubernetes",
        f"--volume=claim:{volume_path}",
        f"--registry={registry_host}",
        "--base_image=localhost/base",
        f"--workdir={volume_path}/runs",
    ]
    _, stderr = finish_process(start_command(*args, "--sweep=seed=0", cwd=root), timeout=1200)
    assert "Building" in stderr

    with open(root / "src/lab/task.py", "a") as file:
        file.write("# An edit to the code needs no new image.\n")
    start_time = time.perf_counter()
    _, stderr = run_command(*args, "--sweep=seed=0,1", cwd=root)
    assert "Building" not in stderr
    print(f"Launched again in {time.perf_counter() - start_time:.1f} s.")

    shutil.rmtree(root)
    pods = wait_for_pending_pods(2)
    run_buildah("rmi", get_container(pods[0])["image"])  # It must now come from the registry.
    for pod in pods:
        process = start_container(pod, volume_path)
        if "seed-1" in pod["metadata"]["name"]:
            wait_for_step(volume_path / "runs/seed=1", 25, process)
            psutil.Process(process.pid).children(recursive=True)[-1].kill()
        mark_pod_exited(pod, process.wait(240))
        assert process.returncode == 0
    log, _ = run_command("logs", f"--workdir={volume_path}/runs/seed=1")
    assert "Resuming" in log
    expected = read_training_result(volume_path / "direct")
    assert read_training_result(volume_path / "runs/seed=1") == expected
