"""XLM-RoBERTa, which is RoBERTa with another tokenizer."""

import dataclasses

from crossbeam.interop.hf.families.roberta import FAMILY as ROBERTA

FAMILY = dataclasses.replace(
    ROBERTA,
    name="xlm-roberta",
    class_prefix="XLMRoberta",
    class_names={"PreTraining": "XLMRobertaForMaskedLM"},
)
