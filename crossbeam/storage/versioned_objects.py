"""Compare-and-swap writes of a small object, in Cloud Storage or in S3.

The client libraries are slow to import, so each is imported on first use.
"""

import contextlib
import functools
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from botocore.client import BaseClient

# Identifies one version of an object: a Cloud Storage generation, or an S3 ETag.
type VersionTag = int | str

S3_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class Version(NamedTuple):
    """An object's version, and the `owner` that wrote it."""

    tag: VersionTag
    owner: str | None


class VersionConflictError(Exception):
    """The object doesn't have the version that a write expected."""


class VersionedObject(Protocol):
    """An object in a bucket that changes only if it has the version that the caller last saw."""

    def get_version(self) -> Version | None:
        """Returns the current version, or None if the object doesn't exist."""

    def write(
        self, content: str, owner: str, expected_tag: VersionTag | None, timeout: float
    ) -> VersionTag:
        """Replaces the object, and returns the new version's tag.

        Args:
            content: The new content.
            owner: The writer's id, which is stored in the object's metadata.
            expected_tag: The version to replace, or None if the object must not exist.
            timeout: The timeout of each request, in seconds.

        Raises:
            VersionConflictError: The current version isn't `expected_tag`.
        """

    def delete(self, expected_tag: VersionTag) -> None:
        """Deletes the object if its version is `expected_tag`."""


def open_versioned_object(url: str) -> VersionedObject:
    """Returns the implementation for an s3:// or a gs:// `url`."""
    return S3Object(url) if url.startswith("s3://") else GcsObject(url)


class GcsObject:
    """A `VersionedObject` in Cloud Storage, whose tags are generation numbers."""

    def __init__(self, url: str) -> None:
        from google.cloud.storage import Blob, Client

        self._create_blob = functools.partial(Blob.from_uri, url, Client(project=None))

    def get_version(self) -> Version | None:
        from google.api_core.exceptions import NotFound

        blob = self._create_blob()
        with contextlib.suppress(NotFound):
            blob.reload()
            return Version(blob.generation, (blob.metadata or {}).get("owner"))
        return None

    def write(
        self, content: str, owner: str, expected_tag: VersionTag | None, timeout: float
    ) -> VersionTag:
        from google.api_core.exceptions import PreconditionFailed
        from google.cloud.storage.retry import DEFAULT_RETRY

        blob = self._create_blob()
        blob.metadata = {"owner": owner}
        try:
            blob.upload_from_string(
                content,
                if_generation_match=expected_tag or 0,  # Generation 0 means no object.
                timeout=timeout,
                retry=DEFAULT_RETRY.with_delay(maximum=2),
            )
        except PreconditionFailed:
            raise VersionConflictError from None
        return blob.generation

    def delete(self, expected_tag: VersionTag) -> None:
        self._create_blob().delete(if_generation_match=expected_tag)


class S3Object:
    """A `VersionedObject` in S3. An ETag is a content hash, so each write needs new content."""

    def __init__(self, url: str) -> None:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self._location = {"Bucket": bucket, "Key": key}

    def get_version(self) -> Version | None:
        client = get_s3_client()
        try:
            response = client.head_object(**self._location)
        except client.exceptions.ClientError as error:
            if get_s3_error_code(error) == "404":
                return None
            raise
        # Servers differ in the case of metadata keys.
        owners = (value for key, value in response["Metadata"].items() if key.lower() == "owner")
        return Version(response["ETag"], next(owners, None))

    def write(
        self, content: str, owner: str, expected_tag: VersionTag | None, timeout: float
    ) -> VersionTag:
        client = get_s3_client(timeout)
        condition = {"IfMatch": expected_tag} if expected_tag else {"IfNoneMatch": "*"}
        try:
            response = client.put_object(
                **self._location, Body=content, Metadata={"owner": owner}, **condition
            )
        except client.exceptions.ClientError as error:
            if get_s3_error_code(error) in S3_CONFLICT_CODES:
                raise VersionConflictError from None
            raise
        return response["ETag"]

    def delete(self, expected_tag: VersionTag) -> None:
        # Some servers ignore IfMatch on a delete, so the tag is also compared first.
        version = self.get_version()
        if version is not None and version.tag == expected_tag:
            get_s3_client().delete_object(**self._location, IfMatch=expected_tag)


@functools.cache
def get_s3_client(timeout: float = 60) -> "BaseClient":
    """Returns a cached botocore client, with a connect and read `timeout` in seconds."""
    import botocore.config
    import botocore.session

    client_config = botocore.config.Config(connect_timeout=timeout, read_timeout=timeout)
    return botocore.session.get_session().create_client("s3", config=client_config)


def get_s3_error_code(error: Exception) -> str:
    """Returns the code of a botocore error, such as "NoSuchKey", or "None" if it has none."""
    response = getattr(error, "response", None) or {}
    return str(response.get("Error", {}).get("Code"))
