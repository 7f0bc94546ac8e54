"""What a run stores about the model that `init_from` names, in the asset model.json.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

from typing import Any, TypedDict

from crossbeam.interop.hf.families import FAMILIES
from crossbeam.interop.hf.family import Family
from crossbeam.storage.assets import Assets

PRETRAINED_METADATA_ASSET = "model.json"
# These are not in model.json, because that is a part of the cache key of tabular examples.
SOURCE_DIGESTS_ASSET = "source_digests.json"
TOKEN_ROWS_ASSET = "token_rows.json"

TASK_HEAD_PATTERN = "^(pooler|classifier|next_sentence|mlm_)"


class PretrainedMetadata(TypedDict, total=False):
    """The content of model.json, which is empty for a run without `init_from`.

    Attributes:
        init_from: The value of `init_from` that the other fields describe.
        family: The name of the model's family.
        settings: The crossbeam settings that the model determines.
        base: The published model, if the base weights still equal its weights.
        commit: The hub commit of `base`.
        config: The inheritable entries of the model's config.json.
        generation: The content of its generation_config.json.
        ids: Its special token IDs, as older runs stored them.
        preprocessing: How it resizes and normalizes images.
        labels: Its class names.
        task: The fields of its `LabelSchema` that follow the class names.
        is_wrongly_tied: Whether config.json ties embeddings although `lm_head` has its own values.
        untrained_tokens: The added tokens whose embedding rows the base model never trained.
        inherited_token_rows: The token IDs of each embedding update that `init_from`'s run trained.
    """

    init_from: str
    family: str
    settings: dict[str, Any]
    base: str
    commit: str
    config: dict[str, Any]
    generation: dict[str, Any]
    ids: dict[str, Any]
    preprocessing: dict[str, Any]
    labels: list[str]
    task: list[Any] | None
    is_wrongly_tied: bool
    untrained_tokens: list[int]
    inherited_token_rows: list[list[int]]


def read_pretrained_metadata(assets: Assets) -> PretrainedMetadata:
    """Returns the content of model.json, or an empty dict if the run has no `init_from`."""
    return assets.read_json(PRETRAINED_METADATA_ASSET) or {}


def get_family(assets: Assets, family_kind: str, positions: str) -> Family:
    """Returns the pretrained model's family, or else the default for a model of `family_kind`."""
    name = read_pretrained_metadata(assets).get("family")
    return FAMILIES[name or get_default_family_name(family_kind, positions)]


def get_default_family_name(kind: str, positions: str) -> str:
    """Returns the family of a model that was trained from scratch.

    Args:
        kind: A `Family.kind`, or the name of a built-in workload.
        positions: The value of `model.positions`.
    """
    if kind in ("lm", "decoder"):
        return "llama" if positions == "rotary" else "gpt2"
    if kind == "encoder":
        return "bert"
    return kind.partition("_")[0]
