"""`lm_pretrain` beside a tuned GPT-2 with AdamW, on bytes of WikiText-2 that are seen only once.

Settings are chosen on the end of the training text. `--score` then uses the validation split.
"""

import argparse
import json
import tempfile
from pathlib import Path

import crossbeam
from benchmarks import harness
from benchmarks.harness import Settings
from crossbeam.config import override

# The baseline's token budget by layer count. `lm_pretrain` gets under half of its FLOPs.
BASELINE_TOKENS = {1: 600_000, 2: 900_000, 3: 1_200_000}
BASE_SETTINGS = {"data.tokenizer": "bytes", "data.seq_len": 128, "device_batch": 0, "eval_every": 0}
ABLATIONS: dict[str, Settings] = {
    "all": {},
    "without Muon": {"optimizer.name": "adamw", "optimizer.lr": 3e-3},
    "without RoPE": {"model.positions": "learned"},
    "without QK norm": {"model.qk_norm": False},
    "without squared ReLU": {"model.activation": "gelu_tanh"},
    "with zeroed outputs": {"model.init": "zero_outputs"},
    "with tied embeddings": {"model.tie_embeddings": True},
    "with soft-capped logits": {"model.logit_softcap": 15},
}


def train_on_wikitext(
    recipe: str, settings: Settings, use_validation: bool = False
) -> dict[str, float]:
    """Returns the run's evaluation loss, its training FLOPs, and any expert loads."""
    data: Settings = {"data.train": str(harness.get_data_path("wikitext-2-raw/wiki.test.raw"))}
    if use_validation:
        data["data.eval"] = str(harness.get_data_path("wikitext-2-raw/wiki.valid.raw"))
        data["data.eval_tokens"] = 2**17
    config = override(crossbeam.get_config(recipe), BASE_SETTINGS | data | settings)
    with tempfile.TemporaryDirectory() as workdir:
        crossbeam.train(config, workdir, log_level="error")
        last_row = harness.read_metrics(Path(workdir))[-1]
    loads = {name: round(load, 2) for name, load in last_row.items() if "expert_load" in name}
    return {"loss": round(last_row["eval/loss"], 4), "flops": last_row["train/flops"]} | loads


def train_recipe(layers: int, changes: Settings, use_validation: bool = False) -> dict[str, float]:
    """Trains `lm_pretrain` with `changes`, on 45% of the baseline's tokens."""
    settings = {"model.layers": layers, "tokens": 0.45 * BASELINE_TOKENS[layers]}
    return train_on_wikitext("lm_pretrain", settings | changes, use_validation)


def train_baseline(
    layers: int, lr: float, batch_size: int, use_validation: bool = False
) -> dict[str, float]:
    settings = {
        "model.layers": layers,
        "model.width": 64 * layers,
        "model.heads": layers,
        "model.vocab_size": 0,
        "tokens": BASELINE_TOKENS[layers],
        "batch_size": batch_size,
        "optimizer.lr": lr,
        "optimizer.warmup": 0.1,
    }
    return train_on_wikitext("gpt2_small", settings, use_validation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ablations", "recipe", "baseline"])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, nargs="*", default=[])
    parser.add_argument("--batch", type=int, default=8, help="the baseline's batch size")
    parser.add_argument("--score", action="store_true", help="evaluate on the validation split")
    args = parser.parse_args()

    def print_result(label: object, result: dict[str, float]) -> None:
        print(args.part, args.layers, label, json.dumps(result), flush=True)

    if args.part == "ablations":
        for name, changes in ABLATIONS.items():
            print_result(name, train_recipe(args.layers, changes))
    elif args.part == "recipe":
        for changes in [{"optimizer.lr": lr} for lr in args.lr] or [{}]:
            print_result(changes, train_recipe(args.layers, changes, args.score))
    else:
        for lr in args.lr:
            print_result((lr, args.batch), train_baseline(args.layers, lr, args.batch, args.score))


if __name__ == "__main__":
    main()
