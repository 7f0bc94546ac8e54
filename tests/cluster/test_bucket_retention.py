import pytest

from crossbeam import Config, InputError
from crossbeam.cluster.bucket_retention import Retention, validate_retained_size

SOFT_DELETE = Retention(days=7, cause="soft delete", remedy="disable it")
LARGE_CHECKPOINT_BYTES = 13 * 10**9


def test_small_checkpoints_are_accepted():
    validate_retained_size("gs://b", SOFT_DELETE, [(Config(), 10**7)])


def test_large_checkpoints_are_rejected_with_daily_size_and_remedy():
    with pytest.raises(InputError, match="7 days.*3,744 GB a day; run `disable it`"):
        validate_retained_size("gs://b", SOFT_DELETE, [(Config(), LARGE_CHECKPOINT_BYTES)])


def test_large_checkpoints_are_accepted_with_explicit_interval():
    config = Config()
    config.checkpoint.minutes = 120
    validate_retained_size("gs://b", SOFT_DELETE, [(config, LARGE_CHECKPOINT_BYTES)])
