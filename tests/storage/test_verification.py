"""A flipped bit in any file of a run or of the cache changes no result, or gives an error with its name.

By default each file gets one flip, and the run is resumed for one file of each directory.
CROSSBEAM_DAMAGE_FLIPS=N flips N bits of each file, and resumes after each.
"""

import collections
import contextlib
import dataclasses
import shutil
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from support.corruption import FLIP_COUNT, IS_EXHAUSTIVE, flip_random_bit, list_nonempty_files
from support.datasets import write_table
from support.runs import read_training_result
from support.tiny_configs import make_finetune_config, make_tiny_config
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam.analysis import inspection
from crossbeam.storage.run_directory import RunDirectory

SCHEDULE = {"steps": 3, "log_every": 1, "checkpoint__every": 1}


@dataclasses.dataclass
class Scenario:
    """An interrupted run, the cache that it filled, and the result of the uninterrupted run."""

    config: crossbeam.Config
    cache_root: Path
    interrupted_run: Path  # As if killed after the last row of metrics, before the last save.
    expected_result: tuple


@contextlib.contextmanager
def use_cache(cache_root):
    """Redirects crossbeam's cache, and JAX's compilation cache within it, to `cache_root`."""
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSBEAM_CACHE", str(cache_root))
        jax.config.update("jax_compilation_cache_dir", str(cache_root / "compiled"))
        compilation_cache.reset_cache()
        try:
            yield
        finally:
            jax.config.update("jax_compilation_cache_dir", previous_directory)
            compilation_cache.reset_cache()


def create_scenario(root, config):
    """Trains a reference run, and makes a copy that lacks the last checkpoint."""
    with use_cache(root / "cache"):
        reference_run = crossbeam.train(config, root / "reference").workdir
    interrupted = RunDirectory(shutil.copytree(reference_run, root / "interrupted"))
    interrupted.get_checkpoint_path(3).rmtree()
    interrupted.write_last_saved_step(2)
    interrupted.write_status_file("launch", {"launch": "a1b2"})
    interrupted.write_benchmark_result(
        {"step": 2, "request": {}, "time": 1.5, "scores": {"acc": 0.25}}
    )
    expected_result = read_training_result(reference_run)
    return Scenario(config, root / "cache", root / "interrupted", expected_result)


@pytest.fixture(scope="module")
def text_scenario(tmp_path_factory, text):
    config = make_tiny_config(text, model__layers=1, **SCHEDULE)
    return create_scenario(tmp_path_factory.mktemp("text"), config)


@pytest.fixture(scope="module")
def dpo_scenario(tmp_path_factory):
    """A LoRA run, which adds a frozen base and assets that affect the loss."""
    root = tmp_path_factory.mktemp("dpo")
    pairs = [(f"{number} Answer:", " Paris", " Rome") for number in range(20)]
    config = make_finetune_config(
        write_llama_checkpoint(root / "source"),
        write_table(root / "pairs.csv", pairs, "prompt,chosen,rejected"),
        workload="lm_dpo",
        data__text="prompt,chosen,rejected",
        data__holdout=0.2,
        model__lora_rank=2,
        **SCHEDULE,
    )
    return create_scenario(root, config)


def copy_run(scenario, destination):
    shutil.rmtree(destination, ignore_errors=True)
    return shutil.copytree(scenario.interrupted_run, destination)


def resume_run(scenario, workdir):
    with use_cache(scenario.cache_root):
        crossbeam.train(scenario.config, workdir)


def format_errors(workdir):
    errors = inspection.verify_run(workdir)
    return "; ".join(f"{name} {message}" for name, message in errors.items())


def is_read_back(name):
    return not (name.startswith("tensorboard/") or name.endswith(".log"))


def select_files_to_resume(names):
    """Returns each top-level file and the first file of each directory, or all if exhaustive."""
    if IS_EXHAUSTIVE:
        return set(names)
    first_names = {}
    for name in names:
        if is_read_back(name) and not name.startswith("checkpoints/1/"):
            directory = "/".join(name.split("/")[:-1][:2])
            first_names.setdefault(directory or name, name)
    return set(first_names.values())


@pytest.mark.parametrize("scenario_name", ["text_scenario", "dpo_scenario"])
def test_flipped_bit_in_run_is_reported_and_does_not_affect_resume(
    request, tmp_path, scenario_name
):
    scenario = request.getfixturevalue(scenario_name)
    assert inspection.verify_run(scenario.interrupted_run) == {}
    names = list_nonempty_files(scenario.interrupted_run)
    if scenario_name == "dpo_scenario" and not IS_EXHAUSTIVE:
        # The text scenario covers all other kinds of file.
        names = [name for name in names if "assets/" in name or name.startswith("base/")]
    names_to_resume = select_files_to_resume(names)
    counts = collections.Counter()
    for seed, name in enumerate(names * FLIP_COUNT):
        workdir = copy_run(scenario, tmp_path / "run")
        flip_random_bit(workdir / name, seed)
        if is_read_back(name):
            assert name in format_errors(workdir)
            counts["reported by --verify"] += 1
        if name in names_to_resume:
            resume_run(scenario, workdir)
            assert read_training_result(workdir) == scenario.expected_result, name
            counts["resumed with the same result"] += 1
            is_repaired_by_resume = not name.startswith(("checkpoints/1/", "evals/", "logs/"))
            if is_repaired_by_resume:
                assert inspection.verify_run(workdir) == {}, name
    print(scenario_name, len(names), "files:", dict(counts))


def test_altered_reference_log_probs_are_reported_and_not_trained_on(dpo_scenario, tmp_path):
    workdir = copy_run(dpo_scenario, tmp_path / "run")
    file = workdir / "assets/reference.json"
    content = bytearray(file.read_bytes())
    for index in range(len(content) - 1):
        if content[index : index + 2] == b"[-":  # Change the next digit, so the JSON stays valid.
            content[index + 2] ^= 2 if content[index + 2] == ord("1") else 1
    file.write_bytes(content)
    assert inspection.verify_run(workdir) == {"assets/reference.json": "fails its checksum"}
    resume_run(dpo_scenario, workdir)
    assert read_training_result(workdir) == dpo_scenario.expected_result


def test_error_names_corrupt_base_file_when_init_from_is_gone(dpo_scenario, tmp_path):
    workdir = copy_run(dpo_scenario, tmp_path / "run")
    file = max(workdir.glob("base/**/d/*"), key=lambda file: file.stat().st_size)
    flip_random_bit(file, seed=0)
    model_directory = Path(dpo_scenario.config.init_from)
    moved_directory = model_directory.rename(tmp_path / "source")
    try:
        with pytest.raises(crossbeam.Error, match=file.name):
            resume_run(dpo_scenario, workdir)
    finally:
        moved_directory.rename(model_directory)


@pytest.mark.parametrize("scenario_name", ["text_scenario", "dpo_scenario"])
def test_flipped_bit_in_cache_does_not_affect_training(request, tmp_path, scenario_name):
    scenario = request.getfixturevalue(scenario_name)
    names = list_nonempty_files(scenario.cache_root)
    program_names = [name for name in names if name.startswith("compiled/")]
    groups = [[name] for name in names if not name.endswith("CACHEDIR.TAG")]
    if not IS_EXHAUSTIVE:
        # Compiling is slow, so all the programs are corrupted together, in one scenario.
        groups = [group for group in groups if group[0] not in program_names]
        if scenario_name == "text_scenario":
            groups.append(program_names)
    for seed, group in enumerate(groups * FLIP_COUNT):
        for directory in "cache", "run":
            shutil.rmtree(tmp_path / directory, ignore_errors=True)
        cache_root = shutil.copytree(scenario.cache_root, tmp_path / "cache")
        for name in group:
            flip_random_bit(cache_root / name, seed)
        if IS_EXHAUSTIVE and group[0] in program_names:
            jax.clear_caches()
        with use_cache(cache_root):
            crossbeam.train(scenario.config, tmp_path / "run")
        assert read_training_result(tmp_path / "run") == scenario.expected_result, group
    print(scenario_name, "cache:", len(groups) * FLIP_COUNT, "runs with the same result")
