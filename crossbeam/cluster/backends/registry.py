"""Maps each value of `--backend` to its `Backend` subclass."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crossbeam.cluster.backends.base import Backend

# The classes are imported on first use, so that `crossbeam --help` imports none of them.
_CLASS_PATHS = {
    "local": "crossbeam.cluster.backends.local:LocalBackend",
    "slurm": "crossbeam.cluster.backends.slurm:SlurmBackend",
    "kubernetes": "crossbeam.cluster.backends.kubernetes:KubernetesBackend",
    "vertex": "crossbeam.cluster.backends.vertex:VertexBackend",
}
BACKEND_NAMES = tuple(_CLASS_PATHS)
DEFAULT_BACKEND = "local"


def load_backend_class(name: str) -> "type[Backend]":
    """Imports and returns the backend called `name`, which is one of `BACKEND_NAMES`."""
    return pkgutil.resolve_name(_CLASS_PATHS[name])
