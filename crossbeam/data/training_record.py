"""Hashes of everything that a run's weights were trained on, stored among its assets.

There is one immutable asset for each training source that the run, or an ancestor, has had.
Evaluation data is filtered by them, so no change of data can make trained content held out.

A training record is that asset: a safetensors file of hash arrays. The assets are the small files
that are stored with a run, by file name.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import safetensors.numpy

from crossbeam.data.cache_entries import Arrays
from crossbeam.errors import InputError
from crossbeam.storage.assets import Assets
from crossbeam.storage.content_hash import hash_json

log = logging.getLogger(__name__)

RECORD_SUFFIX = ".trained"
# The names of the records of the current training sources, in the sources' order.
CURRENT_RECORDS_ASSET = "training_sources.json"
# The digests of the files that a run trained on before it had records, by path.
UNRECORDED_FILES_ASSET = "unrecorded_files.json"
# With this asset, trained content is counted and stays in the evaluation data. It is never stored.
COUNT_ONLY_ASSET = "count_trained"


def register_sources(assets: Assets, builders: Sequence[tuple[str, Callable[[], Arrays]]]) -> None:
    """Stores a training record for each source that lacks one, and lists them as current.

    Args:
        assets: The run's assets.
        builders: For each source, its content hash and a function that returns its record.
    """
    names = []
    for content_hash, build_record in builders:
        name = hash_json(content_hash) + RECORD_SUFFIX
        if name not in assets:
            assets[name] = safetensors.numpy.save(dict(build_record()))
        names.append(name)
    assets.write_json(CURRENT_RECORDS_ASSET, names)


def list_records(assets: Mapping[str, bytes]) -> list[str]:
    """Returns the sorted asset names of all training records, including earlier sources'."""
    return sorted(name for name in assets if name.endswith(RECORD_SUFFIX))


def list_current_records(assets: Assets) -> list[str]:
    """Returns the asset name of the training record of each current training source."""
    return list(assets.read_json(CURRENT_RECORDS_ASSET) or [])


def load_field(assets: Mapping[str, bytes], names: Iterable[str], field: str) -> np.ndarray:
    """Concatenates the hash array `field` of those training records in `names` that have it."""
    empty = np.zeros(0, np.uint64)
    arrays = [safetensors.numpy.load(assets[name]).get(field, empty) for name in names]
    return np.concatenate([empty, *arrays])


def report_overlap(assets: Assets, summary: str, setting: str, has_remainder: bool) -> None:
    """Logs that the evaluation data holds trained content, which `summary` counts.

    Args:
        assets: The run's assets.
        summary: A count such as "3 of 10 rows".
        setting: The value of `data.eval`, which is empty for the holdout.
        has_remainder: Whether any evaluation data was not trained on.

    Raises:
        InputError: Nothing in `data.eval` is left to score.
    """
    if COUNT_ONLY_ASSET in assets:
        log.warning("%s in %s were trained on, so this is not a held-out score.", summary, setting)
    elif has_remainder:
        eval_name = setting or "the holdout"
        log.warning("%s in %s are also training data, so are not scored.", summary, eval_name)
    elif setting:
        raise InputError(
            f"all of data.eval={setting} has been trained on, by this run or the one that it "
            "starts from; set it to other data, or score it with crossbeam eval"
        )
    else:
        log.warning(
            "%s in the holdout are also training data, so are not scored; set data.eval.", summary
        )


def build_source_overlap_error(setting: str, source: str) -> InputError:
    """Returns the error for `data.eval=setting` if it contains nearly all of `source`."""
    return InputError(
        f"data.eval={setting} contains the content of {source}, which leaves too little to "
        "train on; set data.eval to other data or unset it, and score training data with "
        "crossbeam eval"
    )
