"""`lm_tiny` beside nanoGPT's CPU recipe: entire processes, cold caches, the same evaluation."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from crossbeam.analysis import figures

# nanoGPT's split of tinyshakespeare.
TRAIN_BYTES = 1_003_854
EVAL_BYTES = 111_540


class Result(NamedTuple):
    seconds: float
    eval_loss: float
    curve: list[tuple[float, float]]  # (time, training loss) pairs, from an arbitrary origin.


def train_crossbeam(train_path: Path, eval_path: Path, seed: int) -> Result:
    settings = {"seed": seed, "data.train": train_path, "data.eval": eval_path}
    seconds, rows = harness.train_with_cold_cache("lm_tiny", settings)
    curve = [(row["perf/elapsed_s"], row["train/loss"]) for row in rows]
    return Result(seconds, rows[-1]["eval/loss"], curve)


def train_nanogpt(train_path: Path, eval_path: Path, seed: int) -> Result:
    args = [f"--seed={seed}", "recipe", train_path, eval_path]
    seconds, last_line = harness.run_timed(harness.build_module_command("peers.torch_gpt", *args))
    output = json.loads(last_line)
    return Result(seconds, output["loss"], output["curve"])


def compare_recipes(
    dataset: str, train_path: Path, eval_path: Path, seed_count: int
) -> dict[str, list[Result]]:
    """Prints and returns each recipe's results."""
    results = []
    peer_results = []
    for seed in range(seed_count):
        results.append(train_crossbeam(train_path, eval_path, seed))
        peer_results.append(train_nanogpt(train_path, eval_path, seed))
    results_by_recipe = {"crossbeam's lm_tiny": results, "nanoGPT's CPU recipe": peer_results}
    for recipe, runs in results_by_recipe.items():
        summaries = [f"{run.seconds:.1f} s, loss {run.eval_loss:.3f}" for run in runs]
        print(f"{dataset}, {recipe}:", "; ".join(summaries))
    seconds = statistics.mean(run.seconds for run in results)
    peer_seconds = statistics.mean(run.seconds for run in peer_results)
    print(f"{dataset}: {peer_seconds / seconds:.1f}x sooner", flush=True)
    return results_by_recipe


def plot_curves(results_by_recipe: dict[str, list[Result]], path: str) -> None:
    """Plots each recipe's first seed, with its curve shifted to end when its process does."""
    figure = figures.create_figure(7, 3)
    axes = figure.add_subplot(xlabel="seconds since the process started", ylabel="loss")
    for recipe, (run, *_) in results_by_recipe.items():
        times, losses = np.transpose(run.curve)
        label = f"{recipe}: {run.eval_loss:.2f} held out, after {run.seconds:.0f} s"
        (line,) = axes.plot(times - times[-1] + run.seconds, losses, linewidth=1, label=label)
        axes.plot(run.seconds, run.eval_loss, "o", color=line.get_color())
    axes.set(xlim=0, ylim=(1.4, 3), title="Training on tinyshakespeare, on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    text = harness.get_data_path("tinyshakespeare/input.txt").read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        train_path = Path(scratch, "train.txt")
        eval_path = Path(scratch, "eval.txt")
        train_path.write_bytes(text[:TRAIN_BYTES])
        eval_path.write_bytes(text[TRAIN_BYTES:])
        results = compare_recipes("tinyshakespeare", train_path, eval_path, seed_count=3)
        plot_curves(results, "docs/time_to_result.png")

        # The data directory lacks WikiText-2's training split, so this trains on its test split.
        text = harness.get_data_path("wikitext-2-raw/wiki.valid.raw").read_bytes()[:EVAL_BYTES]
        eval_path.write_bytes(text[: text.rindex(b"\n") + 1])
        train_path = harness.get_data_path("wikitext-2-raw/wiki.test.raw")
        compare_recipes("WikiText-2", train_path, eval_path, seed_count=1)


if __name__ == "__main__":
    main()
