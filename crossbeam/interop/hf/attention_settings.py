"""Converts the keys for RoPE, sliding windows and attention biases that decoder families share.

Each `read_*` function returns fields of `config.Model`, and each `write_*` function returns keys
of config.json.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

from collections.abc import Sequence
from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf.family import HfConfig, UnsupportedSettingError

SLIDING_ATTENTION = "sliding_attention"
FULL_ATTENTION = "full_attention"
# The keys of each `rope_type`, in the order of the values in `model.rope_scaling`.
ROPE_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def read_rope(
    hf_config: HfConfig, default_base: float = 1e4, layer_type: str = ""
) -> dict[str, Any]:
    """Returns `rotary_base` and `rope_scaling`.

    transformers 5 writes `rope_parameters`; transformers 4 wrote `rope_theta` and `rope_scaling`.

    Args:
        hf_config: The content of config.json.
        default_base: The family's default for `rope_theta`.
        layer_type: The entry of `rope_parameters` to read, if it has one for each type of layer.

    Raises:
        UnsupportedSettingError: The scaling is unknown or incomplete, or the rotation is partial.
    """
    parameters = hf_config.get("rope_parameters") or {}
    if layer_type:
        parameters = parameters.get(layer_type) or {}
    parameters = {**parameters, **(hf_config.get("rope_scaling") or {})}
    if original_context := hf_config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original_context
    rope_type = parameters.get("rope_type") or parameters.get("type") or "default"
    scaling_keys = ROPE_SCALING_KEYS.get(rope_type)
    if scaling_keys is None or not all(key in parameters for key in scaling_keys):
        supported = f"{' or '.join(ROPE_SCALING_KEYS)}, with all of its parameters,"
        raise UnsupportedSettingError("rope_scaling", parameters, supported)
    rotary_fraction = parameters.get("partial_rotary_factor", 1)
    if rotary_fraction != 1:
        raise UnsupportedSettingError("partial_rotary_factor", rotary_fraction, 1)
    return {
        "rotary_base": parameters.get("rope_theta") or hf_config.get("rope_theta") or default_base,
        "rope_scaling": tuple(parameters[key] for key in scaling_keys),
    }


def create_rope_parameters(base: float, scaling: Sequence[float] = ()) -> dict[str, Any]:
    """Returns a value of `rope_parameters`. The length of `scaling` determines its `rope_type`."""
    rope_type = next(name for name, keys in ROPE_SCALING_KEYS.items() if len(keys) == len(scaling))
    parameters: dict[str, Any] = {"rope_type": rope_type, "rope_theta": base}
    for key, value in zip(ROPE_SCALING_KEYS[rope_type], scaling, strict=True):
        parameters[key] = int(value) if key == "original_max_position_embeddings" else value
    return parameters


def write_rope(model_config: Model, other_layer_types: HfConfig | None = None) -> dict[str, Any]:
    """Returns the RoPE keys of both transformers 4 and transformers 5.

    Args:
        model_config: The model.
        other_layer_types: The parameters of each type of layer other than full attention. Only
            `rope_parameters` holds them, because transformers 4 would misread them.
    """
    parameters = create_rope_parameters(model_config.rotary_base, model_config.rope_scaling)
    keys = {
        "rope_theta": model_config.rotary_base,
        "rope_scaling": parameters if model_config.rope_scaling else None,
        "rope_parameters": parameters,
    }
    if other_layer_types:
        keys["rope_parameters"] = {FULL_ATTENTION: parameters, **other_layer_types}
    return keys


def read_windows(
    hf_config: HfConfig, window: int | None, is_sliding_by_default: Sequence[bool]
) -> dict[str, Any]:
    """Returns `window`, as the shortest pattern that repeats to give each layer's window size.

    Args:
        hf_config: The content of config.json.
        window: The size of a sliding window, or None to disable them.
        is_sliding_by_default: Whether each layer has a window, if there are no `layer_types`.

    Raises:
        UnsupportedSettingError: A layer has another type than sliding or full attention.
    """
    layer_types = hf_config.get("layer_types") or []
    if not set(layer_types) <= {SLIDING_ATTENTION, FULL_ATTENTION}:
        supported = f"{SLIDING_ATTENTION} or {FULL_ATTENTION}"
        raise UnsupportedSettingError("layer_types", layer_types, supported)
    is_sliding = is_sliding_by_default
    if layer_types:
        is_sliding = [layer_type == SLIDING_ATTENTION for layer_type in layer_types]
    if not window or not any(is_sliding):
        return {"window": ()}
    windows = tuple(window if has_window else 0 for has_window in is_sliding)
    period = next(n for n in range(1, len(windows) + 1) if windows[n:] == windows[:-n])
    return {"window": windows[:period]}


def write_windows(model_config: Model) -> dict[str, Any]:
    """Returns `sliding_window` and `layer_types`, for a model with a window size for each layer."""
    layer_types = [SLIDING_ATTENTION if size else FULL_ATTENTION for size in model_config.window]
    return {"sliding_window": max(model_config.window) or None, "layer_types": layer_types}


def read_attention_bias(hf_config: HfConfig) -> dict[str, Any]:
    """Returns `attention_bias`. The boolean key applies to all four projections."""
    return {"attention_bias": "all" if hf_config.get("attention_bias") else "none"}


def write_attention_bias(model_config: Model) -> dict[str, Any]:
    """Returns the boolean `attention_bias`, which is true if all four projections have biases."""
    return {"attention_bias": model_config.attention_bias == "all"}
