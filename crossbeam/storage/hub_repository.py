"""A model repository on the Hugging Face hub, at one revision.

A file counts as absent only if the hub says so, now or on an earlier request. A failed request is
an error, since the file could be a chat template or a generation config.
"""

import contextlib
import dataclasses
import functools
import logging
import re
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors, utils

from crossbeam.errors import DownloadError, Error
from crossbeam.storage import checksummed_files, outages

log = logging.getLogger(__name__)

COMMIT_PATTERN = re.compile("[0-9a-f]{40}")
# Every model has the first of these files, and every tokenizer has the second.
PROBE_FILES = ("config.json", "tokenizer.json")
METADATA_TIMEOUT_SECONDS = 10
RANGE_TIMEOUT_SECONDS = 30
CLIENT_ERRORS = (OSError, httpx2.HTTPError, errors.HFValidationError)
# A mirror that serves only files answers a request for a listing with one of these.
NO_LISTING_STATUSES = (400, 401, 403, 404, 405, 501)


@dataclasses.dataclass(frozen=True)
class Repository:
    """A model's files on the hub. Call `resolve_commit` first: the rest need a commit revision."""

    repository_id: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repository_id}@{self.revision}"

    @property
    def is_pinned(self) -> bool:
        """Whether the revision is a commit, and not a branch or a tag."""
        return bool(COMMIT_PATTERN.fullmatch(self.revision))

    def resolve_commit(self) -> str:
        """Returns the revision's commit: the hub's, or the cached one if the hub is unreachable.

        A download resolves it, because a mirror may serve files and no API. That also records the
        revision in the hub's cache, for offline use.
        """
        if self.is_pinned:
            return self.revision
        failures = []
        for file in PROBE_FILES:
            try:
                return self._download(file).parent.name
            except CLIENT_ERRORS as error:
                failures.append(error)
            if _get_http_status(failures[-1]) != 404 and not constants.is_offline_mode():
                break
        raise self._convert_error(failures[0], PROBE_FILES[0])

    def fetch_file(self, file: str) -> Path | None:
        """Returns the path of `file` in the hub's cache, or None if the commit has no such file."""
        listing = self._read_entry("files")
        if listing is not None and file not in listing:
            return None
        if self._is_recorded_absent(file):
            return None
        try:
            return self._download(file)
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise self._convert_error(error, file) from None
        except CLIENT_ERRORS as error:
            if self._is_absent(file, error):
                return None
            raise self._convert_error(error, file) from None

    def list_files(self) -> list[str]:
        """Returns the commit's file names, or the cached files' if no listing can be requested."""
        snapshot = self._find_snapshot()
        try:
            listing = self._request_listing()
            if listing is not None:
                return listing
        except CLIENT_ERRORS as error:
            # A cache that another program has filled has no listing, and must outlast an outage.
            if snapshot is None or self._is_reachable():
                raise self._convert_error(error, "the list of files") from None
            _warn_unreachable(str(self))
        if snapshot is None:
            return []
        files = filter(Path.is_file, snapshot.rglob("*"))
        return [file.relative_to(snapshot).as_posix() for file in files]

    def request_range(self, file: str, start: int, size: int) -> bytes | None:
        """Returns part of a file, or None if it is cached or the server doesn't serve the range."""
        if self._find_cached(file) is not None or constants.is_offline_mode():
            return None
        url = huggingface_hub.hf_hub_url(self.repository_id, file, revision=self.revision)
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        request = huggingface_hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=RANGE_TIMEOUT_SECONDS
        )
        # The caller then downloads the whole file, which retries and reports any failure.
        with contextlib.suppress(*CLIENT_ERRORS), request as response:
            if response.status_code == 206:
                return bytes(response.read())
        return None

    def _download(self, file: str) -> Path:
        path = huggingface_hub.hf_hub_download(self.repository_id, file, revision=self.revision)
        return Path(path)

    def _is_reachable(self) -> bool:
        """Returns whether the hub answers a request for a file, if only to deny it."""
        url = huggingface_hub.hf_hub_url(self.repository_id, PROBE_FILES[0], revision=self.revision)
        try:
            huggingface_hub.get_hf_file_metadata(url, timeout=METADATA_TIMEOUT_SECONDS)
        except CLIENT_ERRORS as error:
            return _get_http_status(error) not in (None, *outages.TRANSIENT_HTTP_STATUSES)
        return True

    def _find_cached(self, file: str) -> object:
        """Returns a path as a string, None, or the client's marker of an absent file."""
        return huggingface_hub.try_to_load_from_cache(
            self.repository_id, file, revision=self.revision
        )

    def _find_snapshot(self) -> Path | None:
        """Returns the commit's directory in the hub's cache, or None if it isn't cached."""
        for file in PROBE_FILES:
            path = self._find_cached(file)
            if isinstance(path, str):
                return Path(path).parent
        return None

    def _is_recorded_absent(self, file: str) -> bool:
        """Returns whether the hub has said on an earlier request that the commit lacks `file`."""
        with contextlib.suppress(errors.HFValidationError):
            if not isinstance(self._find_cached(file), str | None):
                return True
        return file in (self._read_entry("absent") or [])

    def _is_absent(self, file: str, error: Exception) -> bool:
        """Returns whether the commit lacks `file`, whose download failed with `error`."""
        if isinstance(error, errors.HFValidationError):
            return False
        with contextlib.suppress(*CLIENT_ERRORS):
            listing = self._request_listing()
            if listing is not None:
                return file not in listing
        if self._find_snapshot() is None:
            return False
        if _get_http_status(error) == 404:
            absent_files = self._read_entry("absent") or []
            self._write_entry("absent", [*absent_files, file])
            return True
        if constants.is_offline_mode():
            log.warning("HF_HUB_OFFLINE is set, and the cache has no %s for %s.", file, self)
            return True
        return False

    def _request_listing(self) -> list[str] | None:
        """Returns the commit's file names, or None in offline mode or if the server lists none."""
        listing = self._read_entry("files")
        if listing is not None:
            return listing
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            tree = huggingface_hub.get_cached_repo_tree(self.repository_id, revision=self.revision)
            return [file.path for file in tree]
        if constants.is_offline_mode():
            return None
        try:
            info = huggingface_hub.model_info(
                self.repository_id, revision=self.revision, timeout=METADATA_TIMEOUT_SECONDS
            )
        except errors.HfHubHTTPError as error:
            if _get_http_status(error) in NO_LISTING_STATUSES:
                return None
            raise
        if not info.siblings:
            return None
        listing = [file.rfilename for file in info.siblings]
        self._write_entry("files", listing)
        return listing

    def _get_entry_path(self, kind: str) -> Path:
        """Returns the path of the cached list of the commit's "files", or of its "absent" ones.

        It is under HF_HOME, so that a copy of that directory works offline.
        """
        name = f"{self.repository_id.replace('/', '--')}--{self.revision}.{kind}"
        return Path(constants.HF_ASSETS_CACHE, "crossbeam", name)

    def _read_entry(self, kind: str) -> list[str] | None:
        with contextlib.suppress(OSError):
            return checksummed_files.read_entry(self._get_entry_path(kind))
        return None

    def _write_entry(self, kind: str, files: list[str]) -> None:
        path = self._get_entry_path(kind)
        with contextlib.suppress(OSError):  # A shared cache may be read-only.
            path.parent.mkdir(parents=True, exist_ok=True)
            checksummed_files.write_entry(path, files)

    def _convert_error(self, error: Exception, file: str) -> Error:
        """Returns the exception to raise for a request for `file` that failed with `error`."""
        name = self.repository_id
        if _get_http_status(error) in outages.TRANSIENT_HTTP_STATUSES:
            context = f"the hub did not serve {file} of {self}"
            return outages.StorageOutageError(context, error.__cause__ or error)
        if isinstance(error, errors.GatedRepoError):
            return DownloadError(
                f"{name} is a gated model; accept its terms on the hub, and set HF_TOKEN to a "
                "token of that account"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return DownloadError(
                f"{name} has no revision {self.revision} on the hub; name a branch, tag or commit"
            )
        is_denied = _get_http_status(error) in (401, 403)
        if is_denied or isinstance(error, errors.RepositoryNotFoundError):
            return DownloadError(
                f"{name} is not a run, a directory or a public model on the hub; check the name, "
                "or set HF_TOKEN for a private or gated model"
            )
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        return DownloadError(
            f"{name} is not a directory, and the hub did not serve {file} at revision "
            f"{self.revision} ({reason}); check the name and retry, or set HF_HUB_OFFLINE=1 "
            "to use only the hub's cache"
        )


@functools.cache
def _warn_unreachable(repository: str) -> None:
    """Logs the warning once for each `repository`."""
    log.warning("The hub is unreachable, so only the cached files of %s are used.", repository)


def _get_http_status(error: BaseException) -> int | None:
    """Returns the HTTP status of `error` or of its cause, if the server answered."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, errors.HfHubHTTPError):
            return int(candidate.response.status_code)
    return None
