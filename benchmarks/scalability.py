"""The time and peak memory of entire commands, at a typical input size and at ten times that."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness, load_latency, synthetic_data


def build_zero_step_command(
    recipe: str, directory: Path, train_path: Path, eval_path: Path, **settings: object
) -> list[str]:
    """Returns a `train` command that prepares the data, and takes no step."""
    data_settings = {"data.train": train_path, "data.eval": eval_path, "steps": 0}
    return harness.build_train_command(recipe, directory / "run", data_settings | settings)


def prepare_corpus_job(directory: Path, megabytes: int) -> list[str]:
    megabyte = synthetic_data.write_text(directory / "piece.txt", 10**6).read_bytes()
    train_path = directory / "all.txt"
    with train_path.open("wb") as file:
        file.writelines([megabyte] * megabytes)
    eval_path = synthetic_data.write_text(directory / "eval.txt", 99, seed=1)
    settings = {"data.tokenizer": "openai-community/gpt2"}
    return build_zero_step_command("lm_tiny", directory, train_path, eval_path, **settings)


def prepare_table_job(directory: Path, row_count: int) -> list[str]:
    train_path = synthetic_data.write_table(directory / "train.csv", row_count, 40)
    eval_path = synthetic_data.write_table(directory / "eval.csv", 8, 40, seed=1)
    model = "sentence-transformers/all-MiniLM-L6-v2"
    return build_zero_step_command(
        "bert_classify", directory, train_path, eval_path, init_from=model
    )


def prepare_images_job(directory: Path, image_count: int) -> list[str]:
    train_path = synthetic_data.write_images(directory / "train", image_count, 64)
    eval_path = synthetic_data.write_images(directory / "eval", 8, 64, seed=1)
    return build_zero_step_command("resnet", directory, train_path, eval_path)


def prepare_report_job(directory: Path, row_count: int) -> list[str]:
    text = synthetic_data.write_text(directory / "text.txt", 10**5)
    load_latency.create_long_run(directory / "run", text, row_count)
    return harness.build_crossbeam_command(
        "report", directory / "run", f"--out={directory}/report.html"
    )


def prepare_sweep_job(directory: Path, unit_count: int) -> list[str]:
    text = synthetic_data.write_text(directory / "text.txt", 10**5)
    return harness.build_crossbeam_command(
        "launch",
        "--config=lm_tiny",
        f"--config.data.train={text}",
        "--backend=slurm",
        f"--sweep=seed={','.join(map(str, range(unit_count)))}",
        f"--workdir={directory}/sweep",
        "--dry_run",
    )


# Each job's typical size, and the function that writes its input and returns its command.
JOBS: dict[str, tuple[int, Callable[[Path, int], list[str]]]] = {
    "corpus": (10, prepare_corpus_job),
    "table": (20_000, prepare_table_job),
    "images": (10_000, prepare_images_job),
    "log": (100_000, prepare_report_job),
    "sweep": (1000, prepare_sweep_job),
}


def main() -> None:
    for name, (typical_size, prepare_job) in JOBS.items():
        for size in typical_size, 10 * typical_size:
            with tempfile.TemporaryDirectory() as scratch:
                command = prepare_job(Path(scratch), size)
                start = time.perf_counter()
                peak = harness.measure_peak_memory(command, CROSSBEAM_CACHE=f"{scratch}/cache")
                seconds = time.perf_counter() - start
                print(f"{name}, {size:,}: {seconds:.1f} s, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
