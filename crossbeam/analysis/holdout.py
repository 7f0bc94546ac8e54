"""The evaluation data of a stored run, and how much of it the run was trained on."""

import logging
from collections.abc import Callable, Mapping

from crossbeam import workloads
from crossbeam.data import sources, training_record
from crossbeam.errors import InputError
from crossbeam.experiment import assembly, config_diff
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.workload import Source, Workload
from crossbeam.workloads import training_history

log = logging.getLogger(__name__)

# Creates the run's workload again, with these settings overridden.
type WorkloadFactory = Callable[[Mapping[str, object]], Workload]


def load_evaluation_source(
    workload: Workload, metadata: CheckpointMetadata, create_workload: WorkloadFactory
) -> Source | None:
    """Returns the evaluation data of `workload`, for the checkpoint with `metadata`.

    The run's own evaluation data excludes everything that was trained on. Any other `data.eval` is
    returned in full, and `get_overlap_metrics` counts the part that was.

    Raises:
        InputError: The holdout is not the run's own, or the workload doesn't read `data.eval`.
    """
    eval_path = workload.config.data.eval
    if eval_path and eval_path != metadata.settings["data.eval"]:
        return _load_unfiltered_source(eval_path, metadata, create_workload)
    source = assembly.load_eval_source(workload)
    has_records = training_record.CURRENT_RECORDS_ASSET in workload.assets
    if eval_path and source is not None and not has_records and _shares_files(source, metadata):
        # An earlier release let data.eval name a whole training source.
        return _load_unfiltered_source(eval_path, metadata, create_workload)
    if source is None:
        uses_holdout = metadata.eval_fingerprint is not None  # The run had one, which is now empty.
    else:
        uses_holdout = bool(sources.compute_fingerprint(source).get("holdout"))
    if uses_holdout:
        _validate_same_split(workload, source, metadata, create_workload)
    return source


def get_overlap_metrics(source: Source) -> dict[str, int]:
    """Returns how many rows, or documents and tokens, of `source` were trained on, if any were."""
    if not hasattr(source, "fingerprint"):
        return {}
    counts = sources.compute_fingerprint(source).get("trained", {})
    return {f"eval/trained_{unit}": count for unit, count in counts.items()}


def _load_unfiltered_source(
    eval_path: str, metadata: CheckpointMetadata, create_workload: WorkloadFactory
) -> Source | None:
    """Returns all the data at `eval_path`, whose fingerprint counts what was trained on."""
    workload = create_workload({"data.eval": eval_path})
    training_history.update_records(metadata, workload.assets, workloads.create_workload)
    workload.assets[training_record.COUNT_ONLY_ASSET] = b""
    source = assembly.load_eval_source(workload)
    if source is None:
        return None
    fingerprint = sources.compute_fingerprint(source)
    is_custom_workload = not isinstance(workload.config.workload, str)
    if is_custom_workload and not metadata.settings["data.eval"]:
        default_source = assembly.load_eval_source(create_workload({"data.eval": ""}))
        if default_source and sources.compute_fingerprint(default_source) == fingerprint:
            raise InputError(
                "this workload doesn't read data.eval; pass examples to run.evaluate()"
            )
    if _shares_files(source, metadata) and not training_record.list_records(workload.assets):
        log.warning(
            "%s is among the run's training data, so this is not a held-out score.",
            workload.config.data.eval,
        )
    return source


def _shares_files(source: Source, metadata: CheckpointMetadata) -> bool:
    """Returns whether the checkpoint was trained on data with one of the files of `source`."""
    file_hashes = set(sources.compute_fingerprint(source)["files"].values())
    trained_hashes = metadata.data_fingerprint["files"].values()
    return metadata.step > 0 and not file_hashes.isdisjoint(trained_hashes)


def _validate_same_split(
    workload: Workload,
    source: Source | None,
    metadata: CheckpointMetadata,
    create_workload: WorkloadFactory,
) -> None:
    """Raises `InputError` unless `source` is split from the same data, and as the run split it."""
    holdout = workload.config.data.holdout
    if holdout != metadata.settings["data.holdout"] or metadata.settings["data.eval"]:
        raise InputError(
            f"data.holdout={holdout} differs from the run's split, so it may include training "
            "examples; name other data with --config.data.eval"
        )
    if source is not None:
        fingerprint = sources.compute_fingerprint(source)
        trained_hashes = set(metadata.data_fingerprint["files"].values())
        has_same_files = set(fingerprint["files"].values()) == trained_hashes
        if has_same_files and fingerprint["content"] == metadata.eval_fingerprint:
            return
    # The holdout differs, perhaps only because of `data.seq_len`, so compare the training data.
    trained_workload = create_workload({"data.seq_len": metadata.settings["data.seq_len"]})
    training_fingerprint = assembly.load_training_data(trained_workload).fingerprint
    difference = config_diff.describe_data_difference(
        metadata.data_fingerprint, training_fingerprint
    )
    if difference:
        raise InputError(
            f"the training data is no longer what the run was split from ({difference}), so its "
            "holdout may include training examples; restore the data, or name other data with "
            "--config.data.eval"
        )
