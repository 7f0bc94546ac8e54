"""Gives a run the training records of the checkpoint that it resumes, branches or starts from.

A training record identifies the examples of one source that some weights were trained on. It keeps
those examples out of the evaluation data of every run that descends from those weights.
"""

import logging
import os
from collections.abc import Callable, Mapping

from crossbeam.config import CODE_PREFIX, Config
from crossbeam.data import training_record
from crossbeam.data.sources import ConcatSource
from crossbeam.data.training_record import CURRENT_RECORDS_ASSET, UNRECORDED_FILES_ASSET
from crossbeam.errors import InputError
from crossbeam.storage.assets import Assets
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata, restore_config
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.storage.run_lookup import parse_branch_from, parse_run_reference
from crossbeam.workload import Workload

log = logging.getLogger(__name__)

INHERITED_RECORDS_ASSET = "inherited_sources.json"  # The names of the records from `init_from`.
MAX_REBUILD_BYTES = 2**30

type WorkloadFactory = Callable[[Config, Mapping[str, bytes]], Workload]


def inherit_records(
    config: Config,
    run_directory: RunDirectory | None,
    assets: Assets,
    create_workload: WorkloadFactory,
) -> None:
    """Updates `assets` to hold the records of all that the run's current weights were trained on.

    Args:
        config: The settings with which the run is about to train.
        run_directory: The run's directory, which may have no checkpoint.
        assets: The assets of the run's checkpoint or of `branch_from`, or else those of a new run.
        create_workload: Creates an earlier run's workload, to rebuild records that it lacks.
    """
    if run_directory and run_directory.list_steps():
        metadata = run_directory.read_latest_metadata()
    elif config.branch_from:
        parent, step = parse_branch_from(config.branch_from)
        metadata = parent.load_checkpoint(step, lambda metadata: metadata)
    else:
        _copy_origin_records(config, assets, create_workload)
        return
    if metadata is None:
        return
    stored_split = [metadata.settings[f"data.{name}"] for name in ("train", "eval", "holdout")]
    is_same_split = stored_split == [config.data.train, config.data.eval, config.data.holdout]
    # With the same split, the run is about to record the data that a rebuild would read.
    update_records(metadata, assets, None if is_same_split else create_workload)


def update_records(
    metadata: CheckpointMetadata, assets: Assets, create_workload: WorkloadFactory | None
) -> None:
    """Updates the records in a checkpoint's `assets` to match what its weights were trained on.

    A checkpoint at step 0 has not trained on its own sources, so it loses their records. One from a
    release without records gets them from its data, if that is small and unchanged.

    Args:
        metadata: The checkpoint's metadata.
        assets: The checkpoint's assets.
        create_workload: Creates the checkpoint's workload. If it is None, nothing is rebuilt.
    """
    if metadata.step == 0:
        inherited_names = assets.read_json(INHERITED_RECORDS_ASSET) or []
        for name in training_record.list_records(assets):
            if name not in inherited_names:
                del assets[name]
        return
    if CURRENT_RECORDS_ASSET in assets or not metadata.data_fingerprint["files"]:
        return
    records = _rebuild_records(metadata, assets, create_workload) if create_workload else {}
    assets.update(records)
    # A user's workload may write no records in any release, so their absence means nothing.
    if not records and not metadata.settings["workload"].startswith(CODE_PREFIX):
        assets.write_json(UNRECORDED_FILES_ASSET, metadata.data_fingerprint["files"])


def _copy_origin_records(config: Config, assets: Assets, create_workload: WorkloadFactory) -> None:
    """Copies the records of the run that `init_from` names, if it names one, to `assets`."""
    reference = parse_run_reference(config.init_from) if config.init_from else None
    if not reference:
        return
    origin_directory, step = reference
    metadata = origin_directory.load_checkpoint(step, lambda metadata: metadata)
    origin_assets = Assets(origin_directory.read_assets(metadata))
    update_records(metadata, origin_assets, create_workload)
    if names := training_record.list_records(origin_assets):
        assets.update({name: origin_assets[name] for name in names})
        assets.write_json(INHERITED_RECORDS_ASSET, names)
    if unrecorded_files := origin_assets.get(UNRECORDED_FILES_ASSET):
        assets[UNRECORDED_FILES_ASSET] = unrecorded_files


def _rebuild_records(
    metadata: CheckpointMetadata, assets: Assets, create_workload: WorkloadFactory
) -> dict[str, bytes]:
    """Returns the records of the checkpoint's training data, or none if it can't be read again."""
    paths = metadata.data_fingerprint["files"]
    if not all(map(os.path.exists, paths)) or sum(map(os.path.getsize, paths)) > MAX_REBUILD_BYTES:
        return {}
    try:
        workload = create_workload(restore_config(metadata), assets)
        fingerprint = ConcatSource(workload.mixture()).fingerprint  # type: ignore[arg-type]
    except InputError as error:
        log.debug("The earlier training data can't be read: %s", error)
        return {}
    if fingerprint["content"] != metadata.data_fingerprint["content"]:
        return {}
    return {name: workload.assets[name] for name in training_record.list_records(workload.assets)}
