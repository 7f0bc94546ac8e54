"""Rejects a launch whose pruned checkpoints would accumulate as billed, deleted bucket objects."""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from crossbeam.config import Checkpoint, Config, get_explicit_fields
from crossbeam.errors import InputError
from crossbeam.storage import paths, versioned_objects
from crossbeam.storage.checksummed_files import JsonObject

MAX_RETAINED_BYTES = 100e9  # This costs about two dollars a month.
GCS_DEFAULT_SOFT_DELETE_DAYS = 7
SECONDS_PER_DAY = 86400


class Retention(NamedTuple):
    """How long a bucket keeps, and bills for, an object after its deletion.

    Attributes:
        days: The retention period, which may be zero or infinite.
        cause: The bucket setting that is responsible.
        remedy: A shell command that turns that setting off.
    """

    days: float
    cause: str = ""
    remedy: str = ""


def fetch_retention(workdir: str) -> Retention:
    """Returns the retention of deleted objects under `workdir`, a `gs://` or `s3://` URL."""
    bucket_name, _, key = workdir.partition("://")[2].partition("/")
    with paths.translate_storage_errors(workdir):
        if workdir.startswith("s3://"):
            return _fetch_s3_retention(bucket_name, key)
        return _fetch_gcs_retention(bucket_name)


def _fetch_gcs_retention(bucket_name: str) -> Retention:
    from google.api_core.exceptions import Forbidden
    from google.cloud.storage import Client

    update_command = f"gcloud storage buckets update {shlex.quote(f'gs://{bucket_name}')}"
    try:
        bucket = Client(project=None).get_bucket(bucket_name)
    except Forbidden:
        cause = "assuming Google's default, since reading the bucket's settings is forbidden"
        return Retention(
            GCS_DEFAULT_SOFT_DELETE_DAYS, cause, f"{update_command} --clear-soft-delete"
        )
    soft_delete_days = (bucket.soft_delete_policy.retention_duration_seconds or 0) / SECONDS_PER_DAY
    if not bucket.versioning_enabled:
        return Retention(soft_delete_days, "soft delete", f"{update_command} --clear-soft-delete")
    expiry_days = min(map(_get_gcs_expiry_days, bucket.lifecycle_rules), default=math.inf)
    remedy = f"{update_command} --no-versioning --clear-soft-delete"
    return Retention(soft_delete_days + max(1, expiry_days), "versioning", remedy)


def _get_gcs_expiry_days(rule: JsonObject) -> float:
    """Returns the days until a lifecycle rule deletes any noncurrent version, or infinity."""
    condition = rule["condition"]
    deletes_all_noncurrent = (
        rule["action"]["type"] == "Delete"
        and condition.keys() <= {"daysSinceNoncurrentTime", "age", "isLive"}
        and condition.get("isLive") is not True
    )
    if not deletes_all_noncurrent:
        return math.inf
    return condition.get("daysSinceNoncurrentTime", condition.get("age", math.inf))


def _fetch_s3_retention(bucket_name: str, key: str) -> Retention:
    client = versioned_objects.get_s3_client()
    try:
        versioning = client.get_bucket_versioning(Bucket=bucket_name)
    except client.exceptions.ClientError as error:
        if versioned_objects.get_s3_error_code(error) in ("AccessDenied", "NotImplemented"):
            return Retention(0)  # Versioning is off by default.
        raise
    if versioning.get("Status") != "Enabled":
        return Retention(0)
    try:
        rules = client.get_bucket_lifecycle_configuration(Bucket=bucket_name)["Rules"]
    except client.exceptions.ClientError:
        rules = []
    expiry_days = min((_get_s3_expiry_days(rule, key) for rule in rules), default=math.inf)
    remedy = (
        f"aws s3api put-bucket-versioning --bucket {shlex.quote(bucket_name)} "
        "--versioning-configuration Status=Suspended"
    )
    return Retention(expiry_days, "versioning", remedy)


def _get_s3_expiry_days(rule: JsonObject, key: str) -> float:
    """Returns the days until a rule deletes any noncurrent version under `key`, or infinity."""
    prefix = rule.get("Filter", rule).get("Prefix", "")  # An old-style rule has no Filter.
    covers_key = (
        rule["Status"] == "Enabled"
        and rule.get("Filter", {}).keys() <= {"Prefix"}
        and f"{key}/".startswith(prefix)
    )
    if not covers_key:
        return math.inf
    return rule.get("NoncurrentVersionExpiration", {}).get("NoncurrentDays", math.inf)


def validate_retained_size(
    workdir: str, retention: Retention, units: Sequence[tuple[Config, int]]
) -> None:
    """Raises InputError if the bucket would retain over `MAX_RETAINED_BYTES` of pruned checkpoints.

    Args:
        workdir: The launch's workdir.
        retention: The retention of its bucket.
        units: The config of each unit, and the size of one of its checkpoints in bytes. A unit
            that sets `checkpoint.minutes` is not counted, since the user has chosen that cost.
    """
    checkpoint_sizes = [size for config, size in units if _uses_default_interval(config)]
    if not checkpoint_sizes or not retention.days:
        return
    bytes_per_day = sum(checkpoint_sizes) * 24 * 60 / Checkpoint.minutes
    is_unlimited = math.isinf(retention.days)
    if is_unlimited or bytes_per_day * retention.days > MAX_RETAINED_BYTES:
        period = "indefinitely" if is_unlimited else f"for {retention.days:g} days"
        raise InputError(
            f"the bucket of {workdir} keeps and bills deleted objects {period} "
            f"({retention.cause}), and pruned checkpoints would add {bytes_per_day / 1e9:,.0f} GB "
            f"a day; run `{retention.remedy}`, or accept the cost by setting "
            "--config.checkpoint.minutes"
        )


def _uses_default_interval(config: Config) -> bool:
    return (
        "checkpoint.minutes" not in get_explicit_fields(config)
        and config.checkpoint.minutes == Checkpoint.minutes
    )
