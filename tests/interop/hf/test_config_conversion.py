"""Every key of config.json that affects a model's output is implemented, or raises an error."""

import pytest

from crossbeam import InputError
from crossbeam.interop.hf.config_conversion import from_hf_config
from crossbeam.interop.hf.families import FAMILIES

DECODER_FAMILIES = [name for name, family in FAMILIES.items() if family.kind == "decoder"]
# These keys of transformers' configs do not affect a trained model's output in crossbeam's tasks.
INERT_KEYS = set(
    """_name_or_path _sliding_window_pattern architectures chunk_size_feed_forward dtype id2label
    initializer_range label2id model_type output_attentions output_hidden_states pretraining_tp
    output_router_logits problem_type reorder_and_upcast_attn return_dict router_aux_loss_coef
    transformers_version use_cache bos_token_id eos_token_id pad_token_id out_features out_indices
    stage_names encoder_stride pooler_act pooler_output_size""".split()  # noqa: SIM905
)
INERT_KEYS_BY_FAMILY = {
    "distilbert": {"tie_word_embeddings"},  # Its masked-token head is never used.
    "qwen2": {"max_window_layers"},  # `layer_types` takes precedence.
    "qwen3": {"max_window_layers"},
    "vit": {"image_size"},  # It is read with the image processor's settings.
}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "t5"),
        ("rope_scaling", {"rope_type": "llama3", "factor": 8}),
        ("rope_scaling", {"rope_type": "yarn", "factor": 4}),
        ("hidden_act", "mish"),
        ("quantization_config", {"bits": 4}),
    ],
)
def test_unimplemented_llama_setting_is_rejected_by_name(key, value):
    hf_config = {"model_type": "llama", "rope_parameters": {"rope_type": "default"}}
    from_hf_config(hf_config, "source")
    with pytest.raises(InputError, match=key):
        from_hf_config(hf_config | {key: value}, "source")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("per_layer_config", {"0": {"hidden_act": "gelu"}}),
        ("transformers_weights", "other.safetensors"),
        ("auto_map", {"AutoModelForCausalLM": "modeling.CustomModel"}),
    ],
)
def test_unimplemented_common_key_is_rejected_for_every_decoder(key, value):
    for family in DECODER_FAMILIES:
        with pytest.raises(InputError, match=key):
            from_hf_config({"model_type": family, key: value}, "source")


def perturb_value(key, value):
    """Returns a different value of the same type."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * value or 1
    if key == "rope_parameters" and "full_attention" in value:
        return {layer_type: rope | {"rope_theta": 7.0} for layer_type, rope in value.items()}
    if key == "rope_parameters":
        return value | {"rope_theta": 7.0}
    if key == "layer_types":
        return ["chunked_attention"] * len(value)
    if isinstance(value, list):
        return [1] * (len(value) + 1)
    return "other" if isinstance(value, str) else 1


def try_read_fields(hf_config):
    """Returns the model's fields, or None if `hf_config` is rejected."""
    try:
        _, fields = from_hf_config(hf_config, "source")
    except InputError:
        return None
    return fields


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_transformers_key_has_an_effect_or_is_rejected(family):
    import transformers

    windows = {"use_sliding_window": True, "sliding_window": 8} if "qwen" in family else {}
    config = transformers.AutoConfig.for_model(family, **windows)
    hf_config = config.to_dict()
    # An alias overrides the key that it stands for.
    aliases = {alias: hf_config[key] for alias, key in config.attribute_map.items()}
    if family == "qwen3_moe":  # Its two spellings of the number of experts determine only shapes.
        aliases = {}
    original_fields = try_read_fields(hf_config)
    assert original_fields is not None
    ignored_keys = {
        key
        for key, value in (hf_config | aliases).items()
        if try_read_fields(hf_config | {key: perturb_value(key, value)}) == original_fields
    }
    training_keys = {key for key in ignored_keys if "drop" in key or key.startswith("summary_")}
    assert ignored_keys - training_keys - INERT_KEYS <= INERT_KEYS_BY_FAMILY.get(family, set())
