"""Runs a job of `stages` through crossbeam's Python interface. Arguments: JOB_JSON WORKDIR."""

import json
import sys

import crossbeam
from benchmarks import stage_jobs
from crossbeam.config import override


def main() -> None:
    job = json.loads(sys.argv[1])
    workdir = sys.argv[2]
    config = override(crossbeam.get_config(job["recipe"]), job["settings"])
    run = crossbeam.train(config, workdir, log_level="debug")
    print("Loaded", flush=True)
    run.predict(stage_jobs.get_prediction_input(job), **job["options"])
    print("Predicted", flush=True)
    if job["format"]:
        run.export(job["format"], f"{workdir}.out")
        print("Exported", flush=True)


if __name__ == "__main__":
    main()
