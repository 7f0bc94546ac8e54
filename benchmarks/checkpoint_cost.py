"""The cost of saving a checkpoint, of verifying one, and of being preempted."""

import argparse
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import harness, step_speed, synthetic_data
from crossbeam import config, training, workloads
from crossbeam.config import recipes
from crossbeam.experiment import assembly, logs, resume
from crossbeam.experiment.input_pipeline import TrainingData
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.storage.checkpoint import array_checksums, file_digests, saving
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.storage.run_directory_writer import RunDirectoryWriter


def create_gpt2_run(scratch: Path) -> tuple[RunSetup, TrainingData, RunDirectory]:
    """Returns the components of a GPT-2 run, whose 124M weights and Adam state take 1.5 GB."""
    training.prepare_process()
    settings = step_speed.make_settings(step_speed.SHAPES[-1], scratch) | {"steps": 100}
    recipe = config.validate_config(config.override(recipes.get_config("gpt2_small"), settings))
    workload = workloads.create_workload(recipe, {})
    setup = RunSetup(workload, assembly.create_layout(workload))
    return setup, assembly.load_training_data(workload), RunDirectory(scratch / "run")


def measure_verification(scratch: Path) -> str:
    """Restores the run in `scratch`, and reports the part of that time which verifies it."""
    setup, data, run_directory = create_gpt2_run(scratch)
    _ = setup.state_factory.abstract_state  # Traces the initializer outside the timed section.
    start = time.perf_counter()
    state, metadata = resume.restore_run(setup, data, run_directory, [])
    total_seconds = time.perf_counter() - start
    assert state is not None

    jax.clear_caches()  # Verifying again must compile, as it did inside the restore.
    start = time.perf_counter()
    file_digests.compute_file_digests(run_directory.get_checkpoint_path(metadata.step))
    array_checksums.PendingChecksums(saving.split_into_items(state)).result()
    verify_seconds = time.perf_counter() - start
    read_seconds = total_seconds - verify_seconds
    return (
        f"verifying adds {verify_seconds:.2f} s to a restore of {read_seconds:.2f} s: "
        f"{verify_seconds / read_seconds:.0%}"
    )


def time_trainer_save(scratch: Path) -> float:
    """Returns the seconds for which a save blocks transformers' Trainer."""
    text = synthetic_data.write_text(scratch / "peer.txt", 20_000)
    flags = ["--steps=4", "--every=1", "--batch=2", "--layers=12", "--width=768", "--vocab=50304"]
    command = harness.build_module_command("peers.hf_trainer", scratch / "peer", text, *flags)
    return statistics.median(harness.run_for_json(command)["saves_s"])


def time_crossbeam_save(scratch: Path) -> tuple[float, float]:
    """Returns the seconds for which a save blocks, and by which it delays two steps in total."""
    setup, data, run_directory = create_gpt2_run(scratch)
    metadata = resume.create_initial_metadata(setup, data)
    runner = assembly.create_step_runner(setup, data, metadata)
    writer = RunDirectoryWriter(run_directory, logs.log_to_file)
    checkpoints = saving.CheckpointManager(writer, resumed_step=None)
    state = runner.initialize_state(lambda: resume.create_initial_state(setup))
    blocking_seconds = []
    seconds_by_saving: dict[bool, list[float]] = {False: [], True: []}
    for is_saving in [False, True] * 4:
        start = time.perf_counter()
        if is_saving:
            checkpoints.save(state, metadata)
            blocking_seconds.append(time.perf_counter() - start)
        for _ in range(2):
            state, _ = runner.run_step(state, runner.fetch_batch(state))
            jax.block_until_ready(state)
        checkpoints.wait_until_finished()
        seconds_by_saving[is_saving].append(time.perf_counter() - start)
    # The first of each kind includes compilation.
    with_save = statistics.median(seconds_by_saving[True][1:])
    without_save = statistics.median(seconds_by_saving[False][1:])
    return statistics.median(blocking_seconds[1:]), with_save - without_save


def benchmark_save(scratch: Path) -> None:
    peer_seconds = time_trainer_save(scratch)
    seconds, delay = time_crossbeam_save(scratch)
    ratio = seconds / peer_seconds
    print(f"a save blocks for {seconds:.2f} s, Trainer's for {peer_seconds:.2f} s: {ratio:.0%}")
    print(f"with its background work on the same cores, it delays training by {delay:.2f} s")
    for _ in range(3):  # Each runs in a new process, as a resume does.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure_verification, [scratch]))


def measure_step_rate(workdir: Path, start_count: int, seconds_per_start: int) -> float:
    """Returns the steps a second of a run that gets a SIGTERM and a restart at each interval."""
    settings = {"data.train": harness.get_data_path("tinyshakespeare/input.txt"), "steps": 10**6}
    command = harness.build_train_command("lm_tiny", workdir, settings)
    start = time.monotonic()
    for number in range(1, start_count + 1):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            time.sleep(start + number * seconds_per_start - time.monotonic())
            process.terminate()
    elapsed = time.monotonic() - start
    return harness.inspect_run(workdir)["step"] / elapsed


def benchmark_preemption(scratch: Path) -> None:
    """Compares five minutes of training, uninterrupted and with a SIGTERM each minute."""
    measure_step_rate(scratch / "warmup", 1, 10)  # Fills the caches.
    uninterrupted = measure_step_rate(scratch / "uninterrupted", 1, 300)
    preempted = measure_step_rate(scratch / "preempted", 5, 60)
    ratio = preempted / uninterrupted
    print(f"{uninterrupted:.1f} steps/s uninterrupted, {preempted:.1f} preempted: {ratio:.0%}")


def main() -> None:
    parts = {"save": benchmark_save, "preempt": benchmark_preemption}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))


if __name__ == "__main__":
    main()
