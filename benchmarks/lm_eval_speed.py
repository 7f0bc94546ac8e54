"""Times `crossbeam eval --tasks` beside lm-evaluation-harness's Hugging Face backend."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import harness, lm_eval_tasks

PEER_SCRIPT = """
import json, sys, lm_eval
from lm_eval.tasks import TaskManager
model, task, batch_size = sys.argv[1:]
output = lm_eval.simple_evaluate(
    "hf", f"pretrained={model},dtype=float32", [task], batch_size=int(batch_size), device="cpu",
    task_manager=TaskManager(include_defaults=False), bootstrap_iters=1000,
)
print(json.dumps(output["results"], default=str))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--examples", type=int, default=256)
    parser.add_argument("--batch", type=int, default=32, help="the peer's batch size")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        text = harness.get_data_path("tinyshakespeare/input.txt")
        settings = {"init_from": args.model, "steps": 0, "data.train": text, "data.holdout": 0}
        harness.run_timed(harness.build_train_command("lm_finetune", scratch / "run", settings))
        for task in lm_eval_tasks.write_tasks(harness.get_data_path(""), scratch, args.examples):
            peer = harness.run_timed(
                [sys.executable, "-c", PEER_SCRIPT, args.model, task, str(args.batch)]
            )
            command = harness.build_crossbeam_command(
                "eval", f"--workdir={scratch}/run", f"--tasks={task}", "--json"
            )
            result = harness.run_timed(command, CROSSBEAM_CACHE=scratch / "cache")
            times = f"{result.seconds:.0f} s against {peer.seconds:.0f} s"
            print(f"{Path(task).stem}: {times}, {peer.seconds / result.seconds:.2f}x")
            print(" ", json.loads(result.last_line))
            print(" ", json.loads(peer.last_line), flush=True)


if __name__ == "__main__":
    main()
