import ast
import dataclasses

from support import ROOT

from crossbeam.cluster.backends.base import BackendOptions
from crossbeam.cluster.backends.registry import BACKEND_NAMES, load_backend_class


def test_every_option_is_read_by_some_backend():
    read_options = set().union(*(load_backend_class(name).option_names for name in BACKEND_NAMES))
    assert read_options == {field.name for field in dataclasses.fields(BackendOptions)} - {"name"}


def test_only_the_registry_contains_backend_names():
    source_paths = [*ROOT.glob("crossbeam/cluster/**/*.py"), *ROOT.glob("crossbeam/cli/**/*.py")]
    file_names = {
        path.name
        for path in source_paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in BACKEND_NAMES
    }
    assert file_names == {"registry.py"}
