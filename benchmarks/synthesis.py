"""Tasks solved within 50,000 candidates: by default, by a policy alone, and by enumeration."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import harness

SEARCHERS = {
    "default": {"init_from": "builtin:synthesis"},
    "trained": {"init_from": "builtin:synthesis", "search.method": "policy"},
    "untrained": {"search.method": "policy"},
    "enumeration": {"search.method": "enumeration"},
}


def evaluate_tasks(workdir: str, task_file: Path, seed: int) -> str:
    """Returns a summary of the run's results on `task_file`."""
    flags = [
        f"--config.data.eval={task_file}",
        f"--config.seed={seed}",
        "--config.search.budget=50000",
    ]
    result = harness.run_timed(
        harness.build_crossbeam_command("eval", f"--workdir={workdir}", "--json", *flags)
    )
    metrics = json.loads(result.last_line)
    rate = metrics["eval/candidates"] * metrics["eval/tasks"] / result.seconds
    return (
        f"{metrics['eval/solved']} of {metrics['eval/tasks']} solved, "
        f"{metrics['eval/generalises']} fit held-out examples, {rate:,.0f} candidates a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", choices=["paper", "development"], help="tune only on development")
    parser.add_argument("--searchers", nargs="+", choices=SEARCHERS, default=SEARCHERS)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    if args.tasks == "paper":
        names = ["crossbeam/sygus_benchmarks.json", "crossbeam/new_benchmarks.json"]
        task_files = list(map(harness.get_data_path, names))
    else:
        names = ["synthesis_tasks.json", "everyday_tasks.json"]
        task_files = list(map(Path(__file__).with_name, names))
    for searcher in args.searchers:
        with tempfile.TemporaryDirectory() as workdir:
            settings = SEARCHERS[searcher] | {"steps": 0, "search.budget": 1}
            harness.run_timed(harness.build_train_command("synthesis", Path(workdir), settings))
            for seed in range(args.seeds):
                for task_file in task_files:
                    summary = evaluate_tasks(workdir, task_file, seed)
                    print(f"{searcher}, seed {seed}, {task_file.stem}: {summary}", flush=True)


if __name__ == "__main__":
    main()
