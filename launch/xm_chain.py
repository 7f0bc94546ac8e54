"""An example XManager script: prepares a corpus, trains a sweep on it, and evaluates each run.

xmanager launch launch/xm_chain.py -- --data=text.txt --workdir=runs/chain
"""

import asyncio
import functools

from absl import app, flags
from xmanager import xm, xm_local

import crossbeam

DATA = flags.DEFINE_string("data", None, "the text files to train on", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "the directory for all jobs' output", required=True)
BACKEND = flags.DEFINE_string("backend", "local", "where the jobs run: local or slurm")
ACCELERATOR = flags.DEFINE_string(
    "accelerator", "cpu", "the accelerator for training and evaluation, such as h100:8"
)


async def run_stage(experiment: xm.Experiment, jobs: list[xm.Job]) -> None:
    """Adds `jobs` to `experiment`, waits until all have finished, and prints their states."""
    work_units = [await experiment.add(job) for job in jobs]
    await asyncio.gather(*(work_unit.wait_until_complete() for work_unit in work_units))
    print([work_unit.get_status().message for work_unit in work_units])


@xm.run_in_asyncio_loop
async def main(_: list[str]) -> None:
    """Runs the three stages, each after the previous one has finished."""
    settings = {"data.train": DATA.value, "steps": 20}
    create_jobs = functools.partial(
        crossbeam.jobs, config="lm_tiny", settings=settings, backend=BACKEND.value
    )
    create_sweep_jobs = functools.partial(
        create_jobs,
        workdir=f"{WORKDIR.value}/runs",
        sweep=["optimizer.lr=0.01,0.02"],
        accelerator=ACCELERATOR.value,
        cpu_per_accelerator=1,
        ram_per_accelerator=4,
    )
    async with xm_local.create_experiment("chain") as experiment:
        await run_stage(experiment, create_jobs("prepare", workdir=f"{WORKDIR.value}/prepare"))
        await run_stage(experiment, create_sweep_jobs("train"))
        await run_stage(experiment, create_sweep_jobs("eval"))


if __name__ == "__main__":
    app.run(main)
