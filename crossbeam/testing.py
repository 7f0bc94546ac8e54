"""`check_workload`, which tests that a workload meets the requirements of exact resumption."""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

from crossbeam import config as configs
from crossbeam.analysis.run import Run
from crossbeam.config import Config, recipes
from crossbeam.experiment import assembly
from crossbeam.models.probes.causality import CausalityError
from crossbeam.storage import paths
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.training import train
from crossbeam.workload import Source

STEP_COUNT = 4
# A short run in full precision, with a checkpoint halfway, that neither stops early nor uploads.
TEST_SETTINGS = {
    "steps": STEP_COUNT,
    "log_every": 1,
    "eval_every": 0,
    "checkpoint.every": STEP_COUNT // 2,
    "wandb": "",
    "precision": "float32",
    "matmul_precision": "full",
    "mesh.fsdp": 1,
    "stop.target": None,
    "stop.floor": None,
    "checkpoint.keep": 3,
}
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-4


class CausalityAssertionError(AssertionError, CausalityError):
    """A `CausalityError` from training, as the AssertionError that `check_workload` raises."""


def check_workload(config: Config | paths.PathLike) -> None:
    """Trains a workload for a few steps in several ways, and checks that the results agree.

    It checks that:

    - the loss is finite;
    - reading a batch twice gives the same examples;
    - a resumed run ends in the same state as an uninterrupted one;
    - evaluation scores each example once, and independently of the others in its batch;
    - FSDP and microbatches change the losses only by rounding. FSDP needs several devices, so on a
      CPU set `JAX_NUM_CPU_DEVICES=2` or more.

    Args:
        config: A config, a recipe's name, or the path of a config file.

    Raises:
        AssertionError: If a check fails. The message says which, and how to fix the workload.

    Example:
        crossbeam.testing.check_workload("examples/spirals.py")
    """
    config = configs.override(recipes.get_config(config), TEST_SETTINGS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        baseline = _train_variant(config, root / "baseline")
        losses = _get_losses(baseline)
        _assert(np.isfinite(losses).all(), f"the loss must be finite, and was {losses}")
        _check_repeatable_reads(baseline)
        _check_exact_resume(config, baseline, root / "resumed")
        eval_source = assembly.load_eval_source(baseline.workload)
        if eval_source is not None:
            _check_evaluation(baseline, eval_source)
        if jax.device_count() > 1:
            sharded = _train_variant(config, root / "fsdp", {"mesh.fsdp": 0, "mesh.data": 1})
            _assert(_are_close(_get_losses(sharded), losses), "FSDP must give the same losses")
        _check_microbatches(config, baseline, root / "microbatches")


def _check_repeatable_reads(run: Run) -> None:
    first_read = jax.tree.leaves(run.batch(1))
    second_read = jax.tree.leaves(run.batch(1))
    _assert(
        all(map(np.array_equal, first_read, second_read)),
        "an example must be the same each time it is read; "
        "take randomness only from transform's rng",
    )


def _check_exact_resume(config: Config, baseline: Run, workdir: Path) -> None:
    """Resumes a copy of `baseline` that lacks its last checkpoint, as if it had been killed."""
    run_directory = RunDirectory(shutil.copytree(baseline.workdir, workdir))
    run_directory.get_checkpoint_path(STEP_COUNT).rmtree()
    run_directory.write_last_saved_step(STEP_COUNT // 2)
    resumed = _train_variant(config, workdir)
    _assert(
        resumed._metadata.state_digest == baseline._metadata.state_digest,
        "a resumed run must end in the same state as an uninterrupted one; keep all state in the "
        "model, and none in the workload",
    )


def _check_evaluation(run: Run, eval_source: Source) -> None:
    """Asserts that evaluation covers each example once, repeats, and ignores batching."""
    metrics = run.evaluate()
    _assert(metrics["eval/examples"] == len(eval_source), "evaluation must score each example once")
    logged_metrics = run._metadata.metrics_row
    names = [name for name, value in metrics.items() if not isinstance(value, list)]
    _assert(
        np.allclose(
            [metrics[name] for name in names],
            [logged_metrics[name] for name in names],
            equal_nan=True,
        ),
        "a loaded run must evaluate as it did in training",
    )
    batched_terms = run.per_example().select_dtypes("number").iloc[0]
    isolated_terms = run.per_example([eval_source[0]]).select_dtypes("number").iloc[0]
    _assert(
        _are_close(batched_terms[isolated_terms.index], isolated_terms, equal_nan=True),
        "an example's score must not depend on the others in its batch",
    )


def _check_microbatches(config: Config, baseline: Run, workdir: Path) -> None:
    """Asserts that two microbatches give the losses of `baseline`, for a stateless model."""
    # Dropout masks and BatchNorm statistics depend on the microbatch, so the losses would differ.
    if baseline._setup.model_spec.is_stateful or config.batch_size % (2 * jax.device_count()):
        return
    run = _train_variant(config, workdir, {"microbatches": 2, "device_batch": 0})
    _assert(
        _are_close(_get_losses(run), _get_losses(baseline)),
        "two microbatches must give the same losses; don't mix examples in loss()",
    )


def _train_variant(config: Config, workdir: Path, overrides: dict[str, int] | None = None) -> Run:
    """Trains a copy of `config` that has `overrides`."""
    variant_config = configs.override(recipes.get_config(config), overrides or {})
    try:
        return train(variant_config, workdir, log_level="error")
    except CausalityError as error:
        raise CausalityAssertionError(str(error)) from None


def _get_losses(run: Run) -> np.ndarray:
    return np.asarray(run.metrics["train/loss"], float)


def _are_close(actual: np.ndarray, expected: np.ndarray, equal_nan: bool = False) -> bool:
    return np.allclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan)


def _assert(condition: object, message: str) -> None:
    """Raises AssertionError even under `python -O`, unlike the assert statement."""
    if not condition:
        raise AssertionError(message)
