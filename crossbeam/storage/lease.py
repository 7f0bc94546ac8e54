"""A lock on a run directory in a bucket, which expires when its holder dies.

Every write is conditional on the object's version, so two processes can't both acquire the lease.
Clocks are never compared: a lease has expired when its version is unchanged for `LEASE_SECONDS`.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
from typing import Self

from crossbeam.errors import Stopped
from crossbeam.storage.run_directory import DEFAULT_LEASE_SECONDS
from crossbeam.storage.versioned_objects import (
    VersionConflictError,
    VersionTag,
    open_versioned_object,
)

log = logging.getLogger(__name__)

RENEWAL_INTERVAL_SECONDS = 2  # Cloud Storage allows one write per second to an object.
LEASE_SECONDS = float(os.environ.get("CROSSBEAM_LEASE_SECONDS", DEFAULT_LEASE_SECONDS))


class LeaseHeldError(Exception):
    """A live process holds the lease."""


class Lease:
    """A context manager that holds the lease in the object `url`, and renews it from a thread.

    Entering waits up to `LEASE_SECONDS` for an existing lease to expire, and raises
    `LeaseHeldError` if its holder renews it in that time.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._object = open_versioned_object(url)
        self._owner_id = uuid.uuid4().hex
        self._is_lost = False
        self._renewal_time = 0.0
        self._released = threading.Event()
        self._thread = threading.Thread(
            target=self._renew_until_released, name="lease", daemon=True
        )

    def __enter__(self) -> Self:
        expired_tag = self._wait_for_expiry()
        try:
            self._write_object(expired_tag)
        except VersionConflictError:
            raise LeaseHeldError from None
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join(LEASE_SECONDS)
        with contextlib.suppress(Exception):  # The lease expires even if this fails.
            self._object.delete(self._tag)

    def raise_if_lost(self) -> None:
        """Raises `Stopped` unless it is safe to write. Call it before each write to the run.

        Half of `LEASE_SECONDS` is reserved as a margin for the write itself.
        """
        deadline = self._renewal_time + LEASE_SECONDS / 2 + RENEWAL_INTERVAL_SECONDS
        if self._is_lost or time.monotonic() > deadline:
            raise Stopped(f"lost the lease {self.url}, so stopped writing")

    def _wait_for_expiry(self) -> VersionTag | None:
        """Returns the tag of the expired lease, or None if there is none or it was released."""
        initial_version = self._object.get_version()
        if initial_version is None:
            return None
        log.info("Waiting up to %.0f s to see whether the last writer is alive.", LEASE_SECONDS)
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 4)
            version = self._object.get_version()
            if version is None:
                return None
            if version != initial_version:
                raise LeaseHeldError
        return initial_version.tag

    def _write_object(self, expected_tag: VersionTag | None) -> None:
        """Acquires or renews the lease, or raises `VersionConflictError` if another process has."""
        renewal_time = time.monotonic()
        # The random suffix makes each version's content unique, which S3's tags need.
        content = f"{LEASE_SECONDS} {uuid.uuid4().hex}"
        try:
            tag = self._object.write(content, self._owner_id, expected_tag, LEASE_SECONDS / 4)
        except VersionConflictError:
            # If a write succeeds and its response is lost, the client's retry conflicts with it.
            version = self._object.get_version()
            if version is None or version.owner != self._owner_id:
                raise
            tag = version.tag
            # The time of that write is unknown, so it doesn't count as a renewal.
            renewal_time = self._renewal_time or renewal_time
        self._tag = tag
        self._renewal_time = renewal_time

    def _renew_until_released(self) -> None:
        while not self._released.wait(RENEWAL_INTERVAL_SECONDS) and not self._is_lost:
            try:
                self._write_object(self._tag)
            except VersionConflictError:
                self._is_lost = True
            except Exception as error:  # A failed token refresh, say. The next attempt may succeed.
                log.warning("Couldn't renew the lease: %s", error)
