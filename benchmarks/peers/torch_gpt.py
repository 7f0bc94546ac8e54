"""Trains a GPT-2 or a Llama in PyTorch, and prints one JSON object.

`recipe` is nanoGPT's CPU recipe, written from its published settings. `steps` times training steps.
"""

import argparse
import collections
import json
import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.peers.torch_transformers import GPT, Llama


def create_adamw(model: nn.Module, fused: bool) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=fused)


def apply_gradients(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train_nanogpt_recipe(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the evaluation loss, the parameter count and the training curve."""
    length = 64
    batch = 12
    steps = 2000
    warmup = 100
    texts = [np.frombuffer(Path(p).read_bytes(), np.uint8) for p in (args.train, args.eval)]
    alphabet, ids = np.unique(np.concatenate(texts), return_inverse=True)
    train, eval_ids = torch.from_numpy(ids).split([len(text) for text in texts])
    model = GPT(len(alphabet), length, layers=4, width=128, heads=4, bias=False)
    optimizer = create_adamw(model, fused=False)  # nanoGPT fuses only on CUDA.
    curve = []
    for step in range(steps):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = (
                1e-3 * (step + 1) / (warmup + 1) if step < warmup else 1e-4 + 9e-4 * cosine
            )
        starts = torch.randint(len(train) - length, (batch, 1))
        loss = model(train[starts + torch.arange(length + 1)])
        loss.backward()
        curve.append((time.perf_counter(), loss.item()))
        apply_gradients(model, optimizer)

    # Every byte but the first is predicted once, in consecutive windows.
    windows = eval_ids.unfold(0, length + 1, length)
    batches = [*windows.split(64), eval_ids[None, len(windows) * length :]]
    with torch.no_grad():
        total = sum(model(b).item() * b[:, 1:].numel() for b in batches if b.shape[1] > 1)
    parameters = sum(p.numel() for p in model.parameters())
    return {"loss": total / (len(eval_ids) - 1), "parameters": parameters, "curve": curve[9::10]}


def run_hf_trainer(args: argparse.Namespace, rows: Tensor) -> list[float]:
    """Returns the time at the end of each step of transformers' Trainer on its own GPT-2."""
    import tempfile

    import transformers as hf

    timestamps = []

    class StepTimer(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            timestamps.append(time.perf_counter())

    config = hf.GPT2Config(
        vocab_size=args.vocab,
        n_positions=args.length,
        n_embd=args.width,
        n_layer=args.layers,
        n_head=args.heads,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
        activation_function="gelu_pytorch_tanh",
    )
    with tempfile.TemporaryDirectory() as output_directory:
        settings = hf.TrainingArguments(
            output_directory,
            per_device_train_batch_size=args.batch,
            max_steps=args.steps,
            use_cpu=True,
            weight_decay=0.1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row[:-1], "labels": row[:-1]} for row in rows.flatten(0, 1)]
        model = hf.GPT2LMHeadModel(config)
        hf.Trainer(model, settings, train_dataset=data, callbacks=[StepTimer()]).train()
    return timestamps


def run_training_loop(
    args: argparse.Namespace, rows: Tensor
) -> tuple[list[float], dict[str, float]]:
    """Returns the time at the end of each step and, on a GPU, a step's slowest kernels in ms."""
    is_gpu = args.device == "cuda"
    sizes = (args.vocab, args.length, args.layers, args.width, args.heads)
    with torch.device(args.device):
        model = Llama(*sizes, args.kv_heads) if args.kv_heads else GPT(*sizes, True)
    optimizer = create_adamw(model, fused=True)
    forward = torch.compile(model) if args.mode == "compile" else model

    def run_step(batch: Tensor) -> float:
        for microbatch in batch.chunk(args.microbatches):
            with torch.autocast(args.device, torch.bfloat16, enabled=is_gpu):
                loss = forward(microbatch) / args.microbatches
            loss.backward()
        apply_gradients(model, optimizer)
        if is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    rows = rows.to(args.device)
    timestamps = list(map(run_step, rows))
    if not is_gpu:
        return timestamps, {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_step(rows[0])
    milliseconds = collections.Counter(
        {event.key[:80]: event.self_device_time_total / 1e3 for event in profile.key_averages()}
    )
    return timestamps, dict(milliseconds.most_common(10))


def time_steps(args: argparse.Namespace) -> dict[str, Any]:
    rows = torch.randint(args.vocab, (args.steps, args.batch, args.length + 1))
    if args.mode == "trainer":
        timestamps = run_hf_trainer(args, rows)
        kernels = {}
    else:
        timestamps, kernels = run_training_loop(args, rows)
    return {
        "step_s": statistics.median(np.diff(timestamps[len(timestamps) // 4 :])),
        "kernels_ms": kernels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("recipe")
    command.add_argument("train")
    command.add_argument("eval")
    command.set_defaults(run=train_nanogpt_recipe)
    command = commands.add_parser("steps")
    command.add_argument("--mode", choices=["eager", "compile", "trainer"], required=True)
    command.add_argument("--device", default="cpu")
    command.add_argument("--microbatches", type=int, default=1)
    command.add_argument("--kv_heads", type=int, default=0, help="if nonzero, the model is a Llama")
    for name in ("layers", "width", "heads", "batch", "length", "vocab", "steps"):
        command.add_argument(f"--{name}", type=int, required=True)
    command.set_defaults(run=time_steps)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    print(json.dumps(args.run(args)))


if __name__ == "__main__":
    main()
