"""The software that a run was trained with, as run.json records it."""

import contextlib
import importlib.metadata
import subprocess
import sys

PACKAGES = ("crossbeam", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")
GIT_TIMEOUT_SECONDS = 5


def get_package_versions() -> dict[str, str]:
    """Returns the versions of Python and of those `PACKAGES` that are installed."""
    versions = {"python": sys.version.split()[0]}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def get_git_commit() -> str | None:
    """Returns the working directory's commit, with `-dirty` if it has edits, or None if unknown."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=GIT_TIMEOUT_SECONDS
        ).strip()
    return None
