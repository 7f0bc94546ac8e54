"""Mixtral, which is Mistral with a mixture of experts."""

import dataclasses
from typing import Any

from crossbeam.interop.hf.families.mistral import FAMILY as MISTRAL
from crossbeam.interop.hf.family import HfConfig, ModelFields


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    mixtral_defaults = {"sliding_window": None, "rope_theta": 1e6}
    return MISTRAL.read_fields({**mixtral_defaults, **hf_config}, fields)


FAMILY = dataclasses.replace(
    MISTRAL,
    name="mixtral",
    class_prefix="Mixtral",
    field_keys=MISTRAL.field_keys
    | {
        "norm_eps": ("rms_norm_eps", 1e-05),
        "experts": ("num_local_experts", 8),
        "experts_per_token": ("num_experts_per_tok", 2),
    },
    fixed_fields=MISTRAL.fixed_fields | {"gates": "normalised"},
    read_fields=_read_fields,
    key_aliases={"num_experts": "num_local_experts"},
    required_keys=MISTRAL.required_keys | {"router_jitter_noise": 0},
    expert_modules={
        "router": "block_sparse_moe.gate",
        "gate": "block_sparse_moe.experts.{}.w1",
        "up": "block_sparse_moe.experts.{}.w3",
        "down": "block_sparse_moe.experts.{}.w2",
    },
)
