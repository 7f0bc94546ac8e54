"""The latency of importing, of a large dry run, of loading a 124M run, and of a large report."""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import harness, step_speed

LOAD_SCRIPT = """
import sys, time, resource, psutil
start = time.perf_counter()
import crossbeam, jax
crossbeam.load
initial_rss = psutil.Process().memory_info().rss
weights = jax.block_until_ready(crossbeam.load(sys.argv[1]).weights)
seconds = time.perf_counter() - start
peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
growth = (peak_rss - initial_rss) / sum(array.nbytes for array in weights.values())
print(f"{seconds:.1f} s with imports; memory grew by {growth:.2f}x the weights")
"""


def create_long_run(workdir: Path, text: Path, row_count: int) -> None:
    """Trains a short run, and replaces its metrics with `row_count` rows of a noisy curve."""
    harness.run_timed(
        harness.build_train_command("lm_tiny", workdir, {"data.train": text, "steps": 20})
    )
    train_row, eval_row = harness.read_metrics(workdir)
    with (workdir / "metrics.jsonl").open("w") as log:
        for step in range(1, row_count + 1):
            template = train_row if step % 1000 else eval_row
            loss = 9 * step**-0.2 + random.gauss(0, 0.05)
            values = {"step": step, "train/loss": loss, "perf/elapsed_s": step / 7}
            print(json.dumps(template | values), file=log)
    shutil.copy(workdir / "metrics.jsonl", workdir / "backup/metrics")


def time_imports() -> None:
    seconds = harness.run_timed([sys.executable, "-c", "import crossbeam"]).seconds
    print(f"import crossbeam: {seconds:.2f} s")
    seconds = harness.run_timed(harness.build_crossbeam_command("--help")).seconds
    print(f"crossbeam --help: {seconds:.2f} s")


def time_dry_run(scratch: Path, text: Path) -> None:
    values = ",".join(map(str, range(1, 11)))
    sweep = [f"--sweep={name}={values}" for name in ("seed", "optimizer.lr", "model.layers")]
    flags = ["--config=gpt2_small", f"--config.data.train={text}", f"--workdir={scratch}/none"]
    cluster = ["--backend=slurm", "--accelerator=h100:8"]
    command = harness.build_crossbeam_command("launch", *flags, *cluster, *sweep, "--dry_run")
    print(f"dry run of 1,000 units in 10 shapes: {harness.run_timed(command).seconds:.1f} s")


def time_load(scratch: Path, settings: harness.Settings) -> None:
    workdir = scratch / "large"
    settings = settings | {"steps": 0, "data.seq_len": 1024}
    harness.run_timed(harness.build_train_command("gpt2_small", workdir, settings))
    print("load:", harness.run_timed([sys.executable, "-c", LOAD_SCRIPT, str(workdir)]).last_line)


def time_report(scratch: Path, text: Path) -> None:
    create_long_run(scratch / "one", text, 100_000)
    without_arrays = shutil.ignore_patterns("d")  # Orbax keeps array data in directories named d.
    for index in range(100):
        shutil.copytree(scratch / "one", scratch / f"sweep/{index}", ignore=without_arrays)
    report = scratch / "report.html"
    command = harness.build_crossbeam_command("report", scratch / "sweep", f"--out={report}")
    seconds = harness.run_timed(command).seconds
    megabytes = report.stat().st_size / 1e6
    print(f"report on 100 runs of 100,000 rows: {seconds:.1f} s, {megabytes:.1f} MB")


def main() -> None:
    time_imports()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        settings = step_speed.make_settings(step_speed.SHAPES[-1], scratch)
        time_dry_run(scratch, settings["data.train"])
        time_load(scratch, settings)
        time_report(scratch, settings["data.train"])


if __name__ == "__main__":
    main()
