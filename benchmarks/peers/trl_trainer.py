"""Trains one epoch of LoRA or DPO with TRL, without activation checkpointing."""

import argparse
import json
from pathlib import Path

import datasets
import peft
import trl

from benchmarks.post_training import LORA_RANK, MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["lora", "dpo"])
    parser.add_argument("table", type=Path)
    parser.add_argument("dtype", choices=["float32", "bfloat16"])
    parser.add_argument("batch_size", type=int)
    args = parser.parse_args()
    options = {
        "output_dir": args.table.parent / "trl",
        "num_train_epochs": 1,
        "per_device_train_batch_size": args.batch_size,
        "use_cpu": True,
        "bf16": args.dtype == "bfloat16",
        "gradient_checkpointing": False,
        "report_to": [],
        "model_init_kwargs": {"dtype": args.dtype if args.method == "lora" else "float32"},
    }
    data = datasets.Dataset.from_list(list(map(json.loads, args.table.read_text().split("\n"))))
    if args.method == "dpo":
        config = trl.DPOConfig(**options, precompute_ref_log_probs=True)
        trl.DPOTrainer(MODEL, args=config, train_dataset=data).train()
    else:
        config = trl.SFTConfig(
            **options, assistant_only_loss=True, train_sampling_strategy="group_by_length"
        )
        lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        trl.SFTTrainer(MODEL, args=config, train_dataset=data, peft_config=lora).train()


if __name__ == "__main__":
    main()
