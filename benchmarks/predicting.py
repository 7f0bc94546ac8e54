"""The latency of a repeated `predict` in Python, beside PyTorch, on the jobs of `stages`."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness, stage_jobs
from benchmarks.stage_jobs import Job


def time_repeated_call(predict: Callable[[], object]) -> float:
    """Returns the median seconds of five calls, after one warm-up call."""
    durations = []
    for _ in range(6):
        start = time.perf_counter()
        predict()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:])


def time_crossbeam(job: Job, workdir: Path) -> float:
    import crossbeam

    run = crossbeam.load(workdir)
    inputs = stage_jobs.get_prediction_input(job)
    return time_repeated_call(lambda: run.predict(inputs, **job["options"]))


def time_pytorch(job: Job, workdir: Path) -> float:
    import torch

    from benchmarks.peers import torch_stages

    task, model = torch_stages.create_task_and_model()
    with torch.inference_mode():
        return time_repeated_call(lambda: task.predict(model.eval(), job["input"]))


TIMERS = {"crossbeam": time_crossbeam, "pytorch": time_pytorch}


def main() -> None:
    # A worker's arguments are JOB WORKDIR SIDE, of which `torch_stages` reads the first two.
    if len(sys.argv) == 4 and sys.argv[3] in TIMERS:
        print(TIMERS[sys.argv[3]](json.loads(sys.argv[1]), Path(sys.argv[2])))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    cases_with_peer = [name for name in stage_jobs.CASES if name != "synthesis"]
    parser.add_argument("cases", nargs="*", default=cases_with_peer)
    parser.add_argument("--large", action="store_true")
    args = parser.parse_args()
    for name in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            job = stage_jobs.create_job(name, args.large, Path(scratch))
            workdir = Path(scratch, "run")
            settings = job["settings"] | {"steps": 0, "data.eval": "", "data.holdout": 0}
            harness.run_timed(harness.build_train_command(job["recipe"], workdir, settings))
            command = harness.build_module_command("predicting", json.dumps(job), workdir)
            seconds = harness.run_for_json([*command, "crossbeam"])
            peer_seconds = harness.run_for_json([*command, "pytorch"])
        times = f"{1e3 * seconds:.1f} ms against {1e3 * peer_seconds:.1f}"
        print(f"{name}: {times}, {peer_seconds / seconds:.2f}x", flush=True)


if __name__ == "__main__":
    main()
