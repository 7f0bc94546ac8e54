"""A run's assets on storage: the current ones in assets/, and every version in backup/assets/.

A checkpoint's metadata holds a manifest: the hash of each asset that it was trained with. A version
is written before any manifest lists it and is never changed, so a start that is killed before its
first checkpoint can't affect earlier ones. Either copy of an asset repairs the other.
"""

import logging
import time
from collections.abc import Iterable, Mapping

from etils import epath

from crossbeam.storage import paths
from crossbeam.storage.checksummed_files import CorruptFileError
from crossbeam.storage.content_hash import hash_bytes

log = logging.getLogger(__name__)

Manifest = Mapping[str, str]  # The hash of each asset, by name.


def _get_current_name(name: str) -> str:
    return f"assets/{name}"


def _get_backup_name(name: str, checksum: str) -> str:
    return f"backup/assets/{checksum}-{name}"


class AssetStore:
    """The assets of the run in `workdir`. Only `write` changes anything."""

    def __init__(self, workdir: epath.Path) -> None:
        self.workdir = workdir

    def _list_directory(self, directory: str) -> set[str]:
        """Returns the names of the files in `directory`, without partial and hidden ones."""
        names = paths.list_file_sizes(self.workdir / directory)
        return {name for name in names if not (name.endswith(".partial") or name.startswith("."))}

    def _list_backups(self) -> set[str]:
        return {f"backup/assets/{name}" for name in self._list_directory("backup/assets")}

    def _read_verified(self, file_name: str, checksum: str) -> bytes | None:
        content = paths.read_if_exists(self.workdir / file_name)
        return content if content is not None and hash_bytes(content) == checksum else None

    def read_unverified(self) -> dict[str, bytes]:
        """Returns the files in assets/, for a run whose checkpoints have no manifest."""
        names = sorted(self._list_directory("assets"))
        contents = {
            name: paths.read_if_exists(self.workdir / _get_current_name(name)) for name in names
        }
        return {name: content for name, content in contents.items() if content is not None}

    def read(self, manifest: Manifest) -> dict[str, bytes]:
        """Returns exactly the assets in `manifest`.

        Raises:
            CorruptFileError: No copy of some asset is intact.
        """
        assets = {}
        for name, checksum in manifest.items():
            current_name = _get_current_name(name)
            backup_name = _get_backup_name(name, checksum)
            content = self._read_verified(current_name, checksum)
            if content is None:
                content = self._read_verified(backup_name, checksum)
            if content is None:
                raise CorruptFileError(
                    f"{self.workdir / current_name} is missing or fails its checksum, and so does "
                    f"its copy {backup_name}; restore either from another copy of the run"
                )
            assets[name] = content
        return assets

    def write(self, assets: Mapping[str, bytes], previous: Manifest | None) -> dict[str, str]:
        """Stores `assets`, replaces corrupt copies of them, and returns their manifest.

        Args:
            assets: The assets of this start.
            previous: The manifest of the checkpoint that it continues from, if that has one.
        """
        manifest = {name: hash_bytes(content) for name, content in assets.items()}
        backups = self._list_backups()
        stored = self.read_unverified()
        # The backups come first, so that a kill leaves every current file with a backup.
        for name, content in assets.items():
            backup_name = _get_backup_name(name, manifest[name])
            if self._read_verified(backup_name, manifest[name]) is None:
                if backup_name in backups:
                    log.warning(
                        "%s is corrupt, and will be written again.", self.workdir / backup_name
                    )
                paths.write_file(self.workdir / backup_name, content)
        # Quarantine the files that crossbeam didn't write, and delete those that nothing uses.
        for name, content in stored.items():
            if content == assets.get(name):
                continue
            checksum = hash_bytes(content)
            is_known = _get_backup_name(name, checksum) in backups
            if previous is not None and not is_known and previous.get(name) != checksum:
                self._quarantine(name, content)
            elif name not in assets and name not in (previous or ()):
                (self.workdir / _get_current_name(name)).unlink()
        for name, content in assets.items():
            if stored.get(name) != content:
                paths.write_file(self.workdir / _get_current_name(name), content)
        return manifest

    def _quarantine(self, name: str, content: bytes) -> None:
        """Moves aside a file that crossbeam didn't write, since it may be a user's edit."""
        destination = self.workdir / "damaged" / f"assets-{time.time_ns()}" / name
        paths.write_file(destination, content)
        (self.workdir / _get_current_name(name)).unlink()
        log.warning(
            "%s is not what the run stored, so is not used. Moved it to %s.",
            self.workdir / _get_current_name(name),
            destination,
        )

    def find_corrupt_files(
        self, latest: Manifest, older: Iterable[Manifest] = ()
    ) -> dict[str, str]:
        """Returns an error message for each corrupt file, by its path relative to `workdir`.

        Args:
            latest: The manifest of the run's latest checkpoint.
            older: The manifests of its other checkpoints.
        """
        errors = {}
        versions = {version for manifest in (latest, *older) for version in manifest.items()}
        for name, checksum in sorted(versions):
            backup_name = _get_backup_name(name, checksum)
            content = paths.read_if_exists(self.workdir / backup_name)
            if content is None:
                errors[backup_name] = "is missing"
            elif hash_bytes(content) != checksum:
                errors[backup_name] = "fails its checksum"
        stored = self.read_unverified()
        # A later start may have stored versions that no checkpoint names yet.
        backups = self._list_backups()
        for name, content in stored.items():
            checksum = hash_bytes(content)
            if (name, checksum) in versions or _get_backup_name(name, checksum) in backups:
                continue
            message = "fails its checksum" if name in latest else "was not stored by this run"
            errors[_get_current_name(name)] = message
        for name in sorted(latest.keys() - stored.keys()):
            errors[_get_current_name(name)] = "is missing"
        return errors
