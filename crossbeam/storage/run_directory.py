"""A run's files, except for its checkpoints' arrays. docs/run-directory.md describes the format."""

import contextlib
import fcntl
import functools
import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Self, cast

from etils import epath

from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, metrics_log, paths, provenance
from crossbeam.storage.asset_store import AssetStore
from crossbeam.storage.checkpoint.checkpoint_metadata import METADATA_FILE, CheckpointMetadata
from crossbeam.storage.checksummed_files import CorruptFileError, JsonObject
from crossbeam.storage.content_hash import hash_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
LOCK_FILE = "lock"
# What a launcher, a file system or a killed start may leave in a directory that has no run yet.
IGNORED_ENTRIES = (LOCK_FILE, "logs", "lost+found")
DEFAULT_LEASE_SECONDS = 60


class RunDirectory:
    """The directory of one run, locally or in a bucket. It doesn't import JAX.

    Only the `write_` methods change anything, and the directory need not exist. All reads are safe
    while another process trains in it.
    """

    def __init__(self, workdir: paths.PathLike) -> None:
        self.path = paths.resolve(workdir)
        self.checkpoints_path = self.path / "checkpoints"
        self.asset_store = AssetStore(self.path)

    def _read_json(self, name: str) -> JsonObject | None:
        """Returns the content of a JSON file, or None if it is missing.

        A corrupt file gives an empty dict and a warning, since checkpoints must load without it.
        """
        content = paths.read_if_exists(self.path / name)
        if content is None:
            return None
        value = checksummed_files.decode_json(content)
        if value is None:
            _warn_once(f"{self.path / name} fails its checksum, so is not used.")
        return value or {}

    def _write_json(self, name: str, content: Mapping[str, object]) -> None:
        paths.write_file(self.path / name, checksummed_files.encode_json(content))

    def contains_run(self) -> bool:
        """Returns whether training has started in this directory.

        Raises:
            InputError: The run has a newer format than this version of crossbeam reads.
        """
        # The version is read unverified, since a newer format may have another kind of checksum.
        content = paths.read_if_exists(self.path / "run.json") or b""
        match = re.search(rb'"crossbeam_format":\s*(\d+)', content)
        if match and int(match[1]) > FORMAT_VERSION and not _is_corrupt_version(content, match):
            raise InputError(
                f"{self.path / 'run.json'} has format {int(match[1])}, from a newer crossbeam; "
                "upgrade crossbeam"
            )
        return b"crossbeam_format" in content or self.read_last_saved_step() is not None

    def validate_contains_run(self) -> Self:
        """Returns `self`, or raises `InputError` if there is no run to read."""
        self._validate_path()
        if not self.contains_run():
            raise InputError(f"{self.path} holds no run")
        return self

    def validate_run_or_empty(self) -> None:
        """Raises `InputError` unless a run can start or resume in this directory."""
        self._validate_path()
        if self.contains_run() or not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"workdir {self.path} is a file; name a directory")
        for entry in self.path.iterdir():
            if not (entry.name in IGNORED_ENTRIES or entry.name.startswith((".", "run.json."))):
                raise InputError(
                    f"workdir {self.path} holds {entry.name} and no run; name a new directory"
                )

    def _validate_path(self) -> None:
        """Rejects glob characters. Orbax writes to such a path, but reads it as a pattern."""
        if match := re.search(r"[\\[*?]", str(self.path)):
            raise InputError(
                f"Orbax can't read checkpoints under a path with {match[0]} in it: {self.path}"
            )

    def get_run_id(self) -> str:
        """Returns the id that the run keeps across resumes and moves. A new run gets a new id."""
        run_info = self._read_json("run.json") or {}
        if run_id := run_info.get("id"):
            return str(run_id)
        metadata = self.read_latest_metadata()
        if metadata and metadata.run_id:
            return metadata.run_id
        return uuid.uuid4().hex

    def has_live_writer(self) -> bool:
        """Returns whether a process holds the run's file lock or, in a bucket, its lease."""
        lock_path = self.path / LOCK_FILE
        try:
            if paths.is_remote(lock_path):
                return _is_lease_active(lock_path)
            return _is_file_locked(lock_path)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def read_settings(self) -> JsonObject:
        """Returns config.json by dotted name, or the latest checkpoint's settings if it is lost.

        Raises:
            CorruptFileError: config.json is corrupt, and there is no intact checkpoint.
        """
        nested_settings = self._read_json("config.json")
        if nested_settings:
            return _flatten_settings(nested_settings)
        if metadata := self.read_latest_metadata():
            return metadata.settings
        if nested_settings is not None:
            raise CorruptFileError(
                f"{self.path / 'config.json'} fails its checksum; resume the run"
            )
        return {}

    def read_assets(self, metadata: CheckpointMetadata | None = None) -> dict[str, bytes]:
        """Returns the verified assets of the checkpoint with `metadata`, by default the latest.

        Raises:
            CorruptFileError: No copy of some asset is intact.
        """
        if metadata is None or metadata.asset_manifest is None:
            metadata = self.read_latest_metadata()
        if metadata is None or metadata.asset_manifest is None:
            return self.asset_store.read_unverified()
        return self.asset_store.read(metadata.asset_manifest)

    def read_metrics(self) -> bytes:
        """Returns the complete lines of metrics.jsonl, verified.

        Raises:
            CorruptFileError: Neither it nor its copy is known to be intact.
        """
        # Retry once: a restarting writer may truncate the copies between the reads of the two.
        with contextlib.suppress(CorruptFileError):
            return metrics_log.read_rows(self.path, self.read_latest_metadata())
        return metrics_log.read_rows(self.path, self.read_latest_metadata())

    def write_run_files(
        self, metadata: CheckpointMetadata, assets: Mapping[str, bytes]
    ) -> dict[str, str]:
        """Writes run.json, config.json, the user's code and `assets`, and returns their manifest.

        run.json is written first, since it marks the directory as a run's.
        """
        run_info = {
            "crossbeam_format": FORMAT_VERSION,
            "id": self.get_run_id(),
            "versions": provenance.get_package_versions(),
            "git_commit": provenance.get_git_commit(),
            "changes": metadata.config_changes,
            "data": metadata.data_fingerprint,
            "parent": metadata.parent,
        }
        self._write_json("run.json", run_info)
        self._write_json("config.json", _nest_settings(metadata.settings))
        if sources := metadata.code_sources:
            text = "\n\n".join(f"# {name}\n{source}" for name, source in sources.items())
            code_path = self.path / get_code_file_name(sources)
            paths.write_file(code_path, checksummed_files.encode_text(text))
        return self.asset_store.write(assets, metadata.asset_manifest)

    def read_status_file(self, name: str) -> JsonObject:
        """Returns the content of logs/NAME.json, which is empty if it is missing or corrupt.

        The launcher, the supervisors, the trainer and `crossbeam stop` communicate in these files.
        """
        return self._read_json(f"logs/{name}.json") or {}

    def write_status_file(self, name: str, content: Mapping[str, object]) -> None:
        """Atomically replaces logs/NAME.json."""
        self._write_json(f"logs/{name}.json", content)

    def read_benchmark_results(self) -> list[JsonObject]:
        """Returns the results that `crossbeam eval --tasks` has stored, oldest first.

        Raises:
            CorruptFileError: A result fails its checksum.
        """
        results = []
        for file in sorted(paths.list_directory(self.path / "evals"), key=lambda file: file.name):
            if file.suffix != ".json" or file.name.startswith("."):
                continue
            result = checksummed_files.decode_json(paths.read_if_exists(file) or b"")
            if result is None:
                raise CorruptFileError(
                    f"{file} fails its checksum; delete it, or run that `eval --tasks` again"
                )
            results.append(result)
        return sorted(results, key=lambda result: result["time"])

    def write_benchmark_result(self, result: JsonObject) -> epath.Path:
        """Stores `result`, over any with the same `step` and `request`, and returns its path."""
        name = f"evals/{result['step']}-{hash_json(result['request'])[:8]}.json"
        with paths.translate_storage_errors(self.path):
            self._write_json(name, result)
        return self.path / name

    def get_checkpoint_path(self, step: int) -> epath.Path:
        """Returns the directory of the checkpoint at `step`, which need not exist."""
        return self.checkpoints_path / str(step)

    def get_base_path(self, checksums: Mapping[str, str]) -> epath.Path:
        """Returns the directory of the frozen weights with `checksums`, which checkpoints share."""
        return self.path / "base" / hash_json(checksums)[:16]

    def read_last_saved_step(self) -> int | None:
        """Returns the step in saved.json, or None if no save has completed.

        This distinguishes a checkpoint that was lost from a save that never finished.
        """
        content = self._read_json("saved.json")
        if content is None:
            return None
        step = content.get("step")
        if isinstance(step, int):
            return step
        # saved.json is corrupt, so the checkpoints stand in for it.
        if not paths.list_directory(self.checkpoints_path):
            return None
        return max(self._find_committed_steps(), default=0)

    def write_last_saved_step(self, step: int) -> None:
        """Records in saved.json that the checkpoint at `step` was committed."""
        self._write_json("saved.json", {"step": step})

    def _find_committed_steps(self) -> set[int]:
        return {
            int(entry.name)
            for entry in paths.list_directory(self.checkpoints_path)
            if entry.name.isdecimal() and paths.get_size(entry / METADATA_FILE) is not None
        }

    def list_steps(self) -> list[int]:
        """Returns the steps of the committed checkpoints, in ascending order.

        The last saved step is listed even if its files have been lost, so that the loss is noticed.
        """
        last_saved_step = self.read_last_saved_step()
        steps = self._find_committed_steps()
        if last_saved_step is not None:
            steps.add(last_saved_step)
        return sorted(steps)

    def load_checkpoint[T](self, step: int | str, load: Callable[[CheckpointMetadata], T]) -> T:
        """Calls `load` with the metadata of one checkpoint, and returns the result.

        Args:
            step: A step number, "best", or "latest" for the latest intact checkpoint.
            load: Reads what the caller needs. It raises `CorruptFileError` on corruption.

        Raises:
            InputError: There is no such checkpoint.
            CorruptFileError: The checkpoint is corrupt or, for "latest", all of them are.
        """
        if step not in ("latest", "best") and not str(step).isdecimal():
            raise InputError(f"step must be latest, best or a number, not {step!r}")
        if not self.list_steps():
            raise InputError(f"{self.path} has no checkpoint yet")
        if step == "latest":
            return cast(T, self.load_latest_intact(load))
        step_number = self._read_best_step() if step == "best" else int(step)
        try:
            return load(CheckpointMetadata.read(self.get_checkpoint_path(step_number)))
        except CorruptFileError as error:
            # A live writer may have saved a better checkpoint, and pruned this one.
            if step == "best" and self._read_best_step() != step_number:
                return self.load_checkpoint(step, load)
            if step_number in self.list_steps():
                raise CorruptFileError(
                    f"checkpoint {step_number} of {self.path} is corrupt: {error}"
                ) from None
            raise InputError(
                f"{self.path} has no checkpoint {step_number}, only {self.list_steps()}"
            ) from None

    def load_latest_intact[T](self, load: Callable[[CheckpointMetadata], T]) -> T | None:
        """Calls `load` on each checkpoint's metadata, latest first, until one call succeeds.

        Returns:
            That call's result, or None if no checkpoint was ever saved.

        Raises:
            CorruptFileError: Every checkpoint's metadata is corrupt, or `load` raised this for it.
        """
        # These are strings, since an exception's traceback would keep the loaded arrays alive.
        errors: dict[int, str] = {}
        # The steps are listed again for each attempt, since a live writer may be pruning them.
        while untried_steps := [step for step in self.list_steps() if step not in errors]:
            step = untried_steps[-1]
            try:
                result = load(CheckpointMetadata.read(self.get_checkpoint_path(step)))
            except CorruptFileError as error:
                errors[step] = str(error)
                continue
            for failed_step, reason in errors.items():
                if failed_step > step:
                    log.warning(
                        "Checkpoint %d is corrupt: %s. Using %d.", failed_step, reason, step
                    )
            return result
        if errors:
            reasons = "; ".join(f"{step}: {reason}" for step, reason in errors.items())
            raise CorruptFileError(
                f"{self.path} has no intact checkpoint, and was not modified ({reasons})"
            )
        return None

    def read_latest_metadata(self) -> CheckpointMetadata | None:
        """Returns the latest intact checkpoint metadata, or None. Arrays are not verified."""
        with contextlib.suppress(CorruptFileError):
            return self.load_latest_intact(lambda metadata: metadata)
        return None

    def _read_best_step(self) -> int:
        best_evaluation = self.load_latest_intact(lambda metadata: metadata.best_evaluation)
        if not best_evaluation:
            raise InputError(f"{self.path} has no best step, since it hasn't been evaluated")
        return int(best_evaluation["step"])


def get_code_file_name(code_sources: Mapping[str, str]) -> str:
    """Returns the path, relative to the run directory, of the file that holds `code_sources`."""
    return f"code/{hash_json(code_sources)}.txt"


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _is_corrupt_version(content: bytes, version_match: re.Match[bytes]) -> bool:
    """Returns whether run.json has the current format, with one flipped bit in its version."""
    if (int(version_match[1]) ^ FORMAT_VERSION).bit_count() != 1:
        return False
    start, end = version_match.span(1)
    repaired = content[:start] + str(FORMAT_VERSION).encode() + content[end:]
    is_corrupt = checksummed_files.decode_json(content) is None
    return is_corrupt and bool(checksummed_files.decode_json(repaired))


def _is_lease_active(lock_path: epath.Path) -> bool:
    """Returns whether the lease was renewed within its duration, which the object starts with."""
    with paths.translate_storage_errors(lock_path):
        match = re.match(rb"(\d+(\.\d*)?) ", lock_path.read_bytes())
        lease_seconds = float(match[1]) if match else DEFAULT_LEASE_SECONDS
        return time.time() - paths.get_modification_time(lock_path) < lease_seconds


def _is_file_locked(lock_path: epath.Path) -> bool:
    with open(lock_path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _nest_settings(settings: JsonObject) -> JsonObject:
    """Converts `{"model.width": 8}` to `{"model": {"width": 8}}`."""
    nested: JsonObject = {}
    for name, value in settings.items():
        *section_names, field_name = name.split(".")
        section = nested
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[field_name] = value
    return nested


def _flatten_settings(section: JsonObject, prefix: str = "") -> JsonObject:
    """Inverts `_nest_settings`."""
    settings: JsonObject = {}
    for name, value in section.items():
        if isinstance(value, dict):
            settings |= _flatten_settings(value, f"{prefix}{name}.")
        else:
            settings[prefix + name] = value
    return settings
