"""Distinguishes the user's functions, classes and modules from those of installed libraries."""

import functools
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2]  # crossbeam is a library even in a source checkout.
LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(PACKAGE_DIRECTORY),
)
LIBRARY_PREFIXES = (
    "<frozen",
    "<string>",
    *(os.path.join(directory, "") for directory in LIBRARY_DIRECTORIES),
)
FRAMEWORK_PACKAGES = {"crossbeam", "flax", "jax", "optax", *sys.stdlib_module_names}
SCRIPT_MODULES = ("<run_path>", "__main__")  # A config file; a script or a notebook.


class UserCode:
    """The set of user-defined code.

    It contains all code outside `LIBRARY_DIRECTORIES`, and the packages that a config's code
    comes from.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        """Includes the package of each of `roots`, even if that package is installed."""
        self._packages = set(map(get_package, roots)) - FRAMEWORK_PACKAGES

    def contains_function(self, function: object) -> bool:
        """Returns whether `function` is a Python function that the user wrote."""
        if not inspect.isfunction(function):
            return False
        code = function.__code__
        if code.co_name == "__annotate__" or code.co_qualname.startswith("__create_fn__"):
            return False  # Python and dataclasses generate these.
        module = str(function.__globals__.get("__name__"))
        return module in SCRIPT_MODULES or self._contains_location(module, [code.co_filename])

    def contains_class(self, cls: type) -> bool:
        """Returns whether the user wrote `cls`."""
        if cls.__module__ in SCRIPT_MODULES:
            return True
        module = sys.modules.get(cls.__module__)
        return module is not None and self.contains_module(module)

    def contains_module(self, module: types.ModuleType) -> bool:
        """Returns whether the user wrote `module`."""
        paths = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
        return self._contains_location(module.__name__, paths)

    def contains_module_named(self, name: str) -> bool:
        """Returns whether the user wrote the module `name`, without importing it."""
        spec = importlib.util.find_spec(name.partition(".")[0])
        paths = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return self._contains_location(name, paths)

    def _contains_location(self, module_name: str, paths: Iterable[str | None]) -> bool:
        return module_name.partition(".")[0] in self._packages or any(map(_is_user_path, paths))


def get_package(value: object) -> str:
    """Returns the name of the top-level package that defines `value`, or its class."""
    value = value.func if isinstance(value, functools.partial) else value
    return str(getattr(value, "__module__", "builtins")).partition(".")[0]


def _is_user_path(path: str | None) -> bool:
    if path is None or path in ("built-in", "frozen"):
        return False
    return not os.path.join(path, "").startswith(LIBRARY_PREFIXES)
