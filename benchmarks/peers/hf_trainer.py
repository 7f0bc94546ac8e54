"""Trains or resumes a GPT-2 with transformers' Trainer, and prints one JSON object."""

import argparse
import hashlib
import json
import time
from pathlib import Path

import torch
import transformers as hf
from transformers.trainer_utils import get_last_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("text", type=Path)
    for name in ("steps", "every", "batch", "layers", "width", "vocab"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    save_seconds = []

    class TimedTrainer(hf.Trainer):
        def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
            start = time.perf_counter()
            super()._save_checkpoint(*args, **kwargs)
            save_seconds.append(time.perf_counter() - start)

    hf.set_seed(0)
    config = hf.GPT2Config(vocab_size=args.vocab, n_embd=args.width, n_layer=args.layers, n_head=4)
    rows = torch.tensor(list(args.text.read_bytes())).unfold(0, 32, 32)
    settings = hf.TrainingArguments(
        str(args.workdir),
        per_device_train_batch_size=args.batch,
        max_steps=args.steps,
        use_cpu=True,
        save_steps=args.every,
        save_total_limit=3,
        report_to=[],
        disable_tqdm=True,
        enable_jit_checkpoint=True,  # Opts in to saving on SIGTERM.
    )
    model = hf.GPT2LMHeadModel(config)
    trainer = TimedTrainer(
        model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows]
    )
    trainer.train(get_last_checkpoint(args.workdir) if args.workdir.exists() else None)
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print(json.dumps({"digest": hashlib.sha256(weights).hexdigest(), "saves_s": save_seconds}))


if __name__ == "__main__":
    main()
