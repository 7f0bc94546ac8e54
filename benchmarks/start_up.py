"""The time to a run's first step, the cost of compiling, and the memory that tokenizing takes."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import harness, synthetic_data

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def time_resumes(scratch: Path) -> None:
    """Times a cold start and three resumes, each until its first new step is logged."""
    workdir = scratch / "resumed"
    settings = {
        "data.train": harness.get_data_path("tinyshakespeare/input.txt"),
        "steps": 10**6,
        "log_every": 1,
    }
    command = harness.build_train_command("lm_tiny", workdir, settings)
    for attempt in range(4):
        step = len(harness.read_metrics(workdir))
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            harness.wait_until(lambda step=step: len(harness.read_metrics(workdir)) > step, process)
            seconds = time.perf_counter() - start
            label = f"resumed at step {step}" if attempt else "new run, cold cache"
            print(f"{label}: first step logged after {seconds:.1f} s", flush=True)
            time.sleep(attempt**2)  # Makes each resume start from a later step.
            process.terminate()


def time_table_starts(scratch: Path) -> None:
    """Times a first run, a second run and a resume, each until it is ready for its first step."""
    table = synthetic_data.write_table(scratch / "table.csv", 200_000, 40)
    settings = {"data.train": table, "init_from": ENCODER}
    for label, run_name in ("cold", "a"), ("warm", "b"), ("resumed", "b"):
        command = harness.build_train_command("bert_classify", scratch / run_name, settings)
        start = time.perf_counter()
        with subprocess.Popen(
            [*command, "--log_level=debug"], stderr=subprocess.PIPE, text=True
        ) as process:
            assert process.stderr
            next(line for line in process.stderr if line.startswith("Ready to step"))
            print(f"{label}: ready after {time.perf_counter() - start:.1f} s", flush=True)
            time.sleep(2)
            process.terminate()
            process.communicate()


def time_compilation(scratch: Path) -> None:
    """Times a short run of each recipe with empty caches, minus the same run with warm ones."""
    text = {"data.train": synthetic_data.write_text(scratch / "text.txt", 40_000)}
    images = {"data.train": synthetic_data.write_images(scratch / "photos", 200, 32)}
    table = {
        "data.train": synthetic_data.write_table(scratch / "table.csv", 200, 20),
        "batch_size": 8,
        "init_from": ENCODER,
    }
    volumes = {"data.train": synthetic_data.write_volumes(scratch / "volumes", 5, (32, 48, 32))}
    settings_by_recipe: dict[str, harness.Settings] = {
        "lm_tiny": text,
        "gpt2_small": text | {"batch_size": 1, "microbatches": 1, "data.seq_len": 64},
        "bert_pretrain": text | {"batch_size": 2},
        "bert_classify": table,
        "bert_choice": table | {"data.text": "text,a,b,c", "batch_size": 2},
        "vit": images,
        "resnet": images,
        "unet3d": volumes,
    }
    for recipe, settings in settings_by_recipe.items():
        directory = scratch / recipe
        seconds = {}
        for name in "cold", "warm":
            command = harness.build_train_command(recipe, directory / name, settings | {"steps": 6})
            seconds[name] = harness.run_timed(command, CROSSBEAM_CACHE=directory / "cache").seconds
        compile_seconds = seconds["cold"] - seconds["warm"]
        print(f"{recipe}: {compile_seconds:.1f} s of {seconds['cold']:.1f}", flush=True)


def measure_tokenization(scratch: Path, megabytes: int, tokenizer: str) -> None:
    text = harness.get_data_path("wikitext-2-raw/wiki.test.raw").read_bytes()
    train_path = scratch / "large.txt"
    with train_path.open("wb") as file:
        file.writelines([text] * round(megabytes * 10**6 / len(text)))
    eval_path = scratch / "eval.txt"
    eval_path.write_text("A short text to score.")
    settings = {
        "data.train": train_path,
        "data.eval": eval_path,
        "data.tokenizer": tokenizer,
        "steps": 0,
    }
    start = time.perf_counter()
    peak = harness.measure_peak_memory(
        harness.build_train_command("lm_tiny", scratch / "large", settings)
    )
    seconds = time.perf_counter() - start
    print(f"{megabytes} MB by {tokenizer}: {seconds:.0f} s, peak {peak / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["resume", "table", "compiling", "tokenize"])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CROSSBEAM_CACHE"] = f"{scratch}/cache"
        if args.part == "resume":
            time_resumes(Path(scratch))
        elif args.part == "table":
            time_table_starts(Path(scratch))
        elif args.part == "compiling":
            time_compilation(Path(scratch))
        else:
            measure_tokenization(Path(scratch), args.megabytes, args.tokenizer)


if __name__ == "__main__":
    main()
