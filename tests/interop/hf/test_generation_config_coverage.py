"""Each field of transformers' generation config is implemented, rejected or without effect."""

import pytest

from crossbeam.interop.hf import generation_config

# These concern only speed, what is returned, beam search, or encoder-decoder models.
INEFFECTIVE_FIELDS = """
_commit_hash _from_model_config bos_token_id cache_config cache_implementation compile_config
continuous_batching_config decoder_start_token_id disable_compile use_mtp diversity_penalty
early_stopping length_penalty low_memory max_cache_len pad_token_id use_cache
max_matching_ngram_size prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values
renormalize_logits return_dict_in_generate speculation_type target_lookbehind transformers_version
"""


@pytest.mark.slow
def test_every_transformers_generation_field_is_classified():
    import transformers

    classified_fields = {
        "eos_token_id",
        *generation_config.IMPLEMENTED_FIELDS,
        *generation_config.NEUTRAL_VALUES,
        *generation_config.NEUTRAL_SAMPLING_VALUES,
        *INEFFECTIVE_FIELDS.split(),
    }
    other_fields = set(vars(transformers.GenerationConfig())) - classified_fields
    assert not {name for name in other_fields if "assistant" not in name and "output_" not in name}
