"""The declarative description of one Hugging Face architecture.

In this package, a "field" belongs to crossbeam's `config.Model`, and a "key" to config.json.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from crossbeam.config import Model

type HfConfig = Mapping[str, Any]  # The content of config.json.
type ModelFields = Mapping[str, Any]  # Values of fields of `config.Model`, by name.

# The entries of `Family.field_keys` that most families share.
COMMON_FIELD_KEYS = {
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
}


class UnsupportedSettingError(Exception):
    """A `key` of config.json has a `value` other than the `supported` one."""

    def __init__(self, key: str, value: object, supported: object) -> None:
        super().__init__(key, value, supported)
        self.key = key
        self.value = value
        self.supported = supported


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one architecture's config.json and tensors correspond to a crossbeam model.

    Attributes:
        name: The `model_type` in config.json.
        kind: The crossbeam model that implements it: decoder, encoder, vit or resnet.
        class_prefix: The start of transformers' class names, such as "Llama".
        class_names: The class for each task whose name is not `{class_prefix}For{task}`.
        supported_tasks: The implemented tasks. If empty, all those of its `kind`.
        mask_includes_leading_space: Whether its mask token also replaces the preceding space.

        field_keys: For each field that one key holds, that key and transformers' default for it.
        fixed_fields: The fields that have the same value in every model of the family.
        read_fields: Computes the fields that depend on several keys, from config.json and from
            the fields above.
        write_keys: The inverse of `read_fields`.
        key_aliases: The standard key for each alias. An alias takes precedence, as in transformers.
        required_keys: The only implemented value of each of these keys.
        exported_keys: Entries to add to the config.json of every export.
        dropout_keys: The field that sets each dropout key.

        body_prefix: The prefix of the names of the tensors outside the task's head.
        modules: The Hugging Face name of each top-level crossbeam module, relative to
            `body_prefix`. A name that starts with "^" is absolute.
        task_modules: For each task, the entries that override `modules`.
        layer_prefix: The name of the list of layers, relative to `body_prefix`.
        layer_modules: The same as `modules`, relative to one layer.
        expert_modules: The same, for a mixture of experts. "{}" stands for the expert's index.
        fused_modules: The crossbeam modules whose outputs are concatenated in one tensor.
        transposes_kernels: Whether a kernel has its output axis first, as in `torch.nn.Linear`.
        position_offset: The number of rows that precede position 0 in the position table.
        norm_offset: The constant that the architecture adds to each norm's stored scale.
        unused_weight_prefixes: The paths of crossbeam weights on which none of its outputs depend.
    """

    name: str
    kind: str
    class_prefix: str
    class_names: dict[str, str] = dataclasses.field(default_factory=dict)
    supported_tasks: tuple[str, ...] = ()
    mask_includes_leading_space: bool = False

    field_keys: dict[str, tuple[str, Any]]
    fixed_fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    read_fields: Callable[[HfConfig, ModelFields], dict[str, Any]] = lambda hf_config, fields: {}
    write_keys: Callable[[Model], dict[str, Any]] = lambda model_config: {}
    key_aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    required_keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    exported_keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    dropout_keys: dict[str, str] = dataclasses.field(default_factory=dict)

    body_prefix: str
    modules: dict[str, str]
    task_modules: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    layer_prefix: str = ""
    layer_modules: dict[str, str] = dataclasses.field(default_factory=dict)
    expert_modules: dict[str, str] = dataclasses.field(default_factory=dict)
    fused_modules: tuple[str, ...] = ()
    transposes_kernels: bool = True
    position_offset: int = 0
    norm_offset: int = 0
    unused_weight_prefixes: tuple[str, ...] = ()

    def get_class_name(self, task: str) -> str:
        """Returns the name of transformers' class for `task`, such as "LlamaForCausalLM"."""
        return self.class_names.get(task, f"{self.class_prefix}For{task}")
