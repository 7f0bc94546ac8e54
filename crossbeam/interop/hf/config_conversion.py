"""Converts between Hugging Face's config.json and the fields of `config.Model`.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

import dataclasses
import itertools
from typing import Any

from crossbeam.config import Model, get_field_metadata
from crossbeam.errors import InputError
from crossbeam.interop.hf.families import FAMILIES
from crossbeam.interop.hf.family import Family, HfConfig, ModelFields, UnsupportedSettingError

# The fields of `Model` that pretrained weights determine.
ARCHITECTURE_FIELDS = [
    name.removeprefix("model.")
    for name, metadata in get_field_metadata().items()
    if metadata.inherited
]
# Of those, these affect a transformer only if its family has them.
FAMILY_SPECIFIC_FIELDS = (
    "ngram_buckets",
    "segments",
    "rotary_base",
    "patch",
    "channels",
    "depths",
    "block",
    "experts_per_token",
    "balance",
    "gates",
)
# crossbeam's name for each of transformers' activations. An export uses the first match.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "relu2": "relu2",
}
# The entries of `Family.required_keys` that apply to every family.
COMMON_REQUIRED_KEYS: dict[str, Any] = {
    "add_cross_attention": False,
    "quantization_config": None,
    "pruned_heads": {},
    "is_encoder_decoder": False,
    "per_layer_config": {},
    "transformers_weights": "model.safetensors",
}


def from_hf_config(hf_config: HfConfig, source: str) -> tuple[Family, dict[str, Any]]:
    """Returns a model's family, and the value of each of `ARCHITECTURE_FIELDS`.

    Args:
        hf_config: The content of config.json.
        source: The name of the model, for error messages.

    Raises:
        InputError: The family or the value of a key is not implemented, or the model has code.
    """
    model_type = hf_config.get("model_type")
    if model_type not in FAMILIES:
        raise InputError(
            f"{source} has model_type {model_type}; only {', '.join(FAMILIES)} are implemented"
        )
    for auto_class, code_reference in (hf_config.get("auto_map") or {}).items():
        if auto_class.startswith("AutoModel"):
            raise InputError(
                f"{source} has auto_map.{auto_class}={code_reference}, but a model's custom code "
                "is never run; remove auto_map from a copy of config.json if it is a standard "
                f"{model_type} model"
            )
    family = FAMILIES[model_type]
    try:
        return family, _read_fields(family, resolve_aliases(family, hf_config))
    except UnsupportedSettingError as error:
        raise InputError(
            f"{source} has {error.key}={error.value}, but only {error.supported} is implemented"
        ) from None


def to_hf_config(family: Family, model_config: Model) -> dict[str, Any]:
    """Returns the keys of config.json that describe `model_config` as a model of `family`.

    Raises:
        InputError: The family cannot express one of the settings.
    """
    resolved_config = resolve_derived_fields(model_config)
    fields = {field: getattr(resolved_config, field) for field in ARCHITECTURE_FIELDS}
    fields["activation"] = next(
        hf_name for hf_name, name in ACTIVATIONS.items() if name == resolved_config.activation
    )
    fields["context"] += family.position_offset
    hf_config = {"model_type": family.name}
    hf_config |= {key: fields[field] for field, (key, _) in family.field_keys.items()}
    hf_config |= family.exported_keys
    hf_config |= family.write_keys(resolved_config)

    # A setting that the family cannot express does not survive a round trip.
    _, reread_fields = from_hf_config(hf_config, family.name)
    reread_config = resolve_derived_fields(Model(**reread_fields))
    lost_settings = [
        f"model.{field}={getattr(model_config, field)}"
        for field in get_effective_fields(family)
        if getattr(reread_config, field) != getattr(resolved_config, field)
    ]
    if lost_settings:
        raise InputError(
            f"transformers' {family.name} has no equivalent of {', '.join(lost_settings)}; "
            "export as onnx or stablehlo"
        )
    return hf_config


def resolve_aliases(family: Family, hf_config: HfConfig) -> dict[str, Any]:
    """Returns `hf_config`, with each of `family.key_aliases` replaced by its standard key."""
    resolved = {key: value for key, value in hf_config.items() if key not in family.key_aliases}
    for alias, key in family.key_aliases.items():
        if alias in hf_config:
            resolved[key] = hf_config[alias]
    return resolved


def get_effective_fields(family: Family) -> list[str]:
    """Returns those of `ARCHITECTURE_FIELDS` that affect a model of `family`."""
    fields = set(family.field_keys)
    if family.kind != "resnet":
        fields |= set(ARCHITECTURE_FIELDS) - set(FAMILY_SPECIFIC_FIELDS)
    if family.fixed_fields.get("positions") == "rotary":
        fields.add("rotary_base")
    if family.kind == "encoder":
        fields.add("segments")
    if family.expert_modules:
        fields.add("gates")
    return [field for field in ARCHITECTURE_FIELDS if field in fields]


def resolve_derived_fields(model_config: Model) -> Model:
    """Returns an equivalent config in which no field has a default that depends on other fields.

    Two configs of the same model are equal in this form. `window` has an entry for each layer.
    """
    expert_width = model_config.expert_width or model_config.hidden_width
    windows = itertools.cycle(model_config.window or [0])
    return dataclasses.replace(
        model_config,
        kv_heads=model_config.key_heads,
        mlp_width=model_config.hidden_width,
        head_dim=model_config.head_width,
        query_scalar=model_config.query_scalar or model_config.head_width,
        expert_width=expert_width if model_config.experts else 0,
        attention_bias=model_config.biased_attention,
        gates="normalised" if model_config.normalises_gates else "raw",
        window=tuple(itertools.islice(windows, model_config.layers)),
    )


def _read_fields(family: Family, hf_config: HfConfig) -> dict[str, Any]:
    """Returns each of `ARCHITECTURE_FIELDS`, in the form in which a user would set it."""
    default_config = Model()
    fields = {field: getattr(default_config, field) for field in ARCHITECTURE_FIELDS}
    fields |= family.fixed_fields
    for field, (key, default) in family.field_keys.items():
        value = hf_config.get(key)
        fields[field] = default if value is None else value
    fields |= family.read_fields(hf_config, fields)
    _validate_required_keys(family, hf_config, fields)

    implied_attention_bias = "all" if fields["bias"] else "none"
    if fields["attention_bias"] == implied_attention_bias:
        fields["attention_bias"] = "same"
    if fields["head_dim"] * fields["heads"] == fields["width"]:
        fields["head_dim"] = 0
    fields["context"] -= family.position_offset
    fields["activation"] = ACTIVATIONS.get(fields["activation"], fields["activation"])
    return fields


def _validate_required_keys(family: Family, hf_config: HfConfig, fields: ModelFields) -> None:
    """Raises UnsupportedSettingError if a key is set to a value that is not implemented."""
    required_keys = family.required_keys | COMMON_REQUIRED_KEYS
    # This rejects a `head_dim` that the family's table does not read.
    required_keys["head_dim"] = fields["head_dim"] or fields["width"] // fields["heads"]
    required_keys["is_causal"] = family.kind == "decoder"
    if "activation" in family.field_keys and fields["activation"] not in ACTIVATIONS:
        activation_key, _ = family.field_keys["activation"]
        required_keys[activation_key] = " or ".join(ACTIVATIONS)
    for key, required_value in required_keys.items():
        if hf_config.get(key) not in (required_value, None):
            raise UnsupportedSettingError(key, hf_config[key], required_value)
