"""The registry of Hugging Face families.

To add one, create a module in this package that defines a `FAMILY`, named after its `model_type`.
"""

import importlib
import pkgutil

from crossbeam.interop.hf.family import Family


def _discover_families() -> dict[str, Family]:
    families = {}
    for module_info in pkgutil.iter_modules(__path__):
        family = importlib.import_module(f"{__name__}.{module_info.name}").FAMILY
        families[family.name] = family
    return families


FAMILIES = _discover_families()  # By `model_type`.
