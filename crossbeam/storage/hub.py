"""Files of a pretrained model, from a directory, a bucket or the Hugging Face hub.

A model is named by a path, by `NAME` or by `NAME@REVISION`. An existing path takes precedence.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import dataclasses
import json
import logging
import os
import re
from collections.abc import MutableMapping
from typing import TYPE_CHECKING

from etils import epath

from crossbeam.errors import DownloadError, InputError
from crossbeam.storage import paths
from crossbeam.storage.checksummed_files import JsonObject

if TYPE_CHECKING:
    from crossbeam.storage.hub_repository import Repository

log = logging.getLogger(__name__)

COMMITS_ASSET = "commits.json"


def is_directory(model: str) -> bool:
    """Returns whether `model` names a directory, locally or in a bucket."""
    return paths.resolve(model).is_dir()


def _parse_repository(model: str) -> "Repository":
    """Returns the hub repository that `model` names, given that it is not a directory."""
    from crossbeam.storage.hub_repository import Repository  # Slow to import.

    name, separator, revision = model.partition("@")
    if separator and name and is_directory(name):
        raise InputError(
            f"{model}: {name} is a directory that holds no run, so it has no step or revision "
            f"{revision!r}; name the directory alone"
        )
    if paths.is_remote(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise DownloadError(f"{model} is not a run or a directory; check the path")
    if separator and not revision:
        raise InputError(f"{model} has an empty revision; use NAME or NAME@REVISION")
    return Repository(name, revision or "main")


def _open_repository(model: str) -> "Repository":
    """Returns the hub repository that `model` names, with its revision resolved to a commit."""
    repository = _parse_repository(model)
    return dataclasses.replace(repository, revision=repository.resolve_commit())


def pin_model(model: str, assets: MutableMapping[str, bytes]) -> str:
    """Returns `NAME@COMMIT` for a hub model, and a directory's path unchanged.

    The commit is the one that a run's `assets` record. If they record none, the revision's current
    commit is recorded there, so that all of the run's files come from it.
    """
    repository_name, separator, revision = model.partition("@")
    # A data set, which is recorded in the same file, may have a model's name.
    key = f"models/{repository_name}@{revision if separator else 'main'}"
    commits = json.loads(assets.get(COMMITS_ASSET, b"{}"))
    if key not in commits:
        if is_directory(model):
            return model
        commits[key] = _parse_repository(model).resolve_commit()
        assets[COMMITS_ASSET] = json.dumps(commits).encode()
        log.info("Reading %s at commit %s.", model, commits[key])
    return f"{repository_name}@{commits[key]}"


def fetch_file(model: str, file: str) -> epath.Path | None:
    """Returns the path of one of the model's files, or None if the model has no such file.

    Raises:
        DownloadError: The file can't be fetched, or it is unknown whether the model has it.
    """
    if is_directory(model):
        path = paths.resolve(model) / file
        # Unlike `exists`, `get_size` doesn't mistake an I/O error for a missing file.
        with paths.translate_storage_errors(path):
            return None if paths.get_size(path) is None else path
    cached_path = _open_repository(model).fetch_file(file)
    return None if cached_path is None else epath.Path(cached_path)


def fetch_json(model: str, file: str) -> JsonObject | None:
    """Returns the content of one of the model's JSON files, or None if it has no such file."""
    path = fetch_file(model, file)
    if path is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None


def list_files(model: str, directory: str = "") -> list[str]:
    """Returns the sorted names of the files in one of the model's directories, without a prefix."""
    if is_directory(model):
        children = paths.list_directory(paths.resolve(model) / directory)
        return sorted(child.name for child in children if not child.is_dir())
    parts = (file.rpartition("/") for file in _open_repository(model).list_files())
    return sorted(name for parent, _, name in parts if parent == directory.strip("/"))


def read_range(model: str, file: str, start: int, size: int) -> bytes | None:
    """Returns part of a file, if possible without downloading it, or None if it is missing."""
    if not is_directory(model):
        content = _open_repository(model).request_range(file, start, size)
        if content is not None:
            return content
    path = fetch_file(model, file)
    return None if path is None else paths.read_range(os.fspath(path), start, size)


def pin_dataset_path(path: str, commits: dict[str, str]) -> str:
    """Returns an `hf://datasets/` path with its revision replaced by a commit.

    Args:
        path: The path of a data set on the hub, or of a file or a directory in one.
        commits: The run's commit for each `NAME@REVISION`. If the path's revision is missing from
            it, the revision's current commit is added.

    Raises:
        DownloadError: `path` is malformed, or the hub didn't resolve its revision.
    """
    import huggingface_hub  # Slow to import.

    try:
        uri = huggingface_hub.parse_hf_uri(path.rstrip("/"))
        if re.fullmatch("[0-9a-f]{40}", uri.revision or ""):
            return path
        key = f"{uri.id}@{uri.revision or 'main'}"
        if key not in commits:
            commits[key] = str(huggingface_hub.dataset_info(uri.id, revision=uri.revision).sha)
            log.info("Reading %s at commit %s.", key, commits[key])
    except Exception as error:  # The hub's client and its HTTP library raise many types.
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(f"{path} could not be downloaded from the hub: {reason}") from None
    return f"{paths.HUB_DATASET_PREFIX}{uri.id}@{commits[key]}/{uri.path_in_repo}".rstrip("/")
