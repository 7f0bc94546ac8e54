"""A run's settings: their declarations, validation and recipes."""

from crossbeam.config.data_section import Data
from crossbeam.config.fields import Checkpoint, Config, Dpo, Grpo, Mesh, Search, Stop
from crossbeam.config.model_section import Model
from crossbeam.config.optimizer_section import Optimizer
from crossbeam.config.settings import (
    CODE_PREFIX,
    flatten,
    freeze,
    get_code_fields,
    get_explicit_fields,
    get_field_metadata,
    override,
    validate_field_name,
)
from crossbeam.config.validation import validate_config

__all__ = [
    "CODE_PREFIX",
    "Checkpoint",
    "Config",
    "Data",
    "Dpo",
    "Grpo",
    "Mesh",
    "Model",
    "Optimizer",
    "Search",
    "Stop",
    "flatten",
    "freeze",
    "get_code_fields",
    "get_explicit_fields",
    "get_field_metadata",
    "override",
    "validate_config",
    "validate_field_name",
]
