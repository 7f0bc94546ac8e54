"""Reads Hugging Face's generation_config.json, which gives the defaults for generation.

Each field that changes which tokens transformers generates is implemented, or raises an error.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from crossbeam.errors import InputError
from crossbeam.generation.token_bans import TokenBans
from crossbeam.interop.hf.family import HfConfig

# `eos_token_id` is implemented too: the workload's `TextProcessor` reads it.
IMPLEMENTED_FIELDS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "do_sample",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "stop_strings",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
)
# Fields that are not implemented, each with the value at which it has no effect.
NEUTRAL_VALUES: dict[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "token_healing": False,
    "watermarking_config": None,
}
# The same, for fields that greedy decoding doesn't read.
NEUTRAL_SAMPLING_VALUES: dict[str, object] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "typical_p": 1,
}
# Old versions of transformers wrote these defaults into every config.json.
LEGACY_DEFAULTS = {"do_sample": False, "max_length": 20, "temperature": 1.0, "top_k": 50}


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """A pretrained model's generation settings. An unset one is None, or has no effect."""

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        """Whether the file explicitly disables sampling."""
        return self.fields.get("do_sample") is False

    @property
    def temperature(self) -> float | None:
        """The sampling temperature. transformers omits the value 1 when it saves the file."""
        return self.fields.get("temperature", 1.0 if self.fields.get("do_sample") else None)

    @property
    def top_k(self) -> int:
        return self.fields.get("top_k", 0)

    @property
    def top_p(self) -> float:
        return self.fields.get("top_p", 1.0)

    @property
    def min_p(self) -> float:
        return self.fields.get("min_p", 0.0)

    @property
    def repetition_penalty(self) -> float:
        return self.fields.get("repetition_penalty", 1.0)

    @property
    def stop_strings(self) -> list[str]:
        strings = self.fields.get("stop_strings", [])
        return [strings] if isinstance(strings, str) else list(strings)

    def get_max_tokens(self, prompt_length: int) -> int | None:
        """Returns the limit on new tokens after a prompt of `prompt_length` tokens, if any."""
        if "max_new_tokens" in self.fields:
            return self.fields["max_new_tokens"]
        max_length = self.fields.get("max_length", LEGACY_DEFAULTS["max_length"])
        if max_length == LEGACY_DEFAULTS["max_length"]:
            return None
        if prompt_length >= max_length:
            raise InputError(
                f"a prompt has {prompt_length} tokens, and the source's generation config has "
                f"max_length={max_length}; set max_tokens"
            )
        return max_length - prompt_length

    def create_bans(self, prompt: Sequence[int], end_tokens: Sequence[int]) -> TokenBans | None:
        """Returns the rules that forbid tokens after `prompt`, or None if there are none."""
        fields = self.fields
        min_new_tokens = fields.get("min_new_tokens", fields.get("min_length", 0) - len(prompt))
        # transformers never bans an end token by itself as a bad word.
        exempt_sequences = [[token] for token in end_tokens]
        bad_words = fields.get("bad_words_ids", [])
        sequences = [sequence for sequence in bad_words if sequence not in exempt_sequences]
        sequences += [[token] for token in fields.get("suppress_tokens", [])]
        bans = TokenBans(
            prompt=list(prompt),
            end_tokens=end_tokens,
            min_new_tokens=max(0, min_new_tokens),
            sequences=sequences,
            first_tokens=fields.get("begin_suppress_tokens", []),
            ngram_size=fields.get("no_repeat_ngram_size", 0),
        )
        return bans if bans.has_rules else None

    def validate_implemented(self, is_sampling: bool, remedy: str) -> None:
        """Raises InputError if an unimplemented field would change the generated tokens.

        Args:
            is_sampling: False for greedy decoding, on which fewer fields have an effect.
            remedy: The end of the error message.
        """
        neutral_values = NEUTRAL_VALUES | (NEUTRAL_SAMPLING_VALUES if is_sampling else {})
        for name, neutral in neutral_values.items():
            if self.fields.get(name, neutral) not in (neutral, [], {}):
                raise InputError(
                    f"the source's generation config has {name}={self.fields[name]}, which is not "
                    f"implemented; {remedy}"
                )


def extract_generation_fields(hf_config: HfConfig) -> dict[str, Any]:
    """Returns config.json's generation fields, which apply without a generation_config.json."""
    defaults = dict.fromkeys(IMPLEMENTED_FIELDS) | NEUTRAL_VALUES | NEUTRAL_SAMPLING_VALUES
    defaults |= LEGACY_DEFAULTS
    return {
        name: value
        for name, value in hf_config.items()
        if name in defaults and value not in (defaults[name], None)
    }


def read_generation_config(pretrained_metadata: Mapping[str, Any]) -> GenerationConfig:
    """Returns the generation settings in `pretrained_metadata`, a run's assets/model.json."""
    fields = pretrained_metadata.get("generation") or {}
    return GenerationConfig({name: value for name, value in fields.items() if value is not None})
