"""RoBERTa, which is BERT with different heads and special tokens."""

import dataclasses

from crossbeam.interop.hf.families.bert import FAMILY as BERT

FAMILY = dataclasses.replace(
    BERT,
    name="roberta",
    class_prefix="Roberta",
    class_names={"PreTraining": "RobertaForMaskedLM"},
    required_keys=BERT.required_keys | {"pad_token_id": 1},
    exported_keys={"pad_token_id": 1},
    body_prefix="roberta",
    modules={
        **{name: hf_name for name, hf_name in BERT.modules.items() if name != "next_sentence"},
        "mlm_dense": "^lm_head.dense",
        "mlm_norm": "^lm_head.layer_norm",
        "mlm_bias": "^lm_head",
    },
    task_modules={
        "SequenceClassification": {
            "pooler": "^classifier.dense",
            "classifier": "^classifier.out_proj",
        }
    },
    position_offset=2,  # Position ids start at pad_token_id + 1.
    unused_weight_prefixes=("next_sentence/",),
    mask_includes_leading_space=True,
)
