"""A file system outage exits with status 75, which restarts the job. A permanent error doesn't.

tests/integration/test_storage_outage_clients.py covers the buckets' clients.
"""

import errno
import os
import shutil

import pytest
from support.runs import read_directory_contents, read_training_result
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam.analysis import inspection


@pytest.fixture(scope="module")
def two_step_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    crossbeam.train(make_toy_config(steps=2), workdir)
    return workdir


@pytest.fixture
def workdir(two_step_run, tmp_path):
    return shutil.copytree(two_step_run, tmp_path / "run")


def resume_with_os_error(workdir, function_name, failing_directory, error_number):
    """Resumes while an `os` function fails under a directory, and returns the run's exception."""
    function = getattr(os, function_name)

    def call_or_fail(path, *args, **kwargs):
        if str(path).startswith(str(failing_directory)):
            raise OSError(error_number, os.strerror(error_number), str(path))
        return function(path, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, function_name, call_or_fail)
        with pytest.raises(crossbeam.Error) as raised:
            crossbeam.train(make_toy_config(steps=4), workdir)
    return raised.value


@pytest.mark.parametrize(
    ("error_number", "expected_status"),
    [(errno.ESTALE, 75), (errno.ETIMEDOUT, 75), (errno.ENOSPC, 1)],
)
def test_failed_save_is_classified_and_resumable(workdir, error_number, expected_status):
    error = resume_with_os_error(workdir, "replace", workdir / "checkpoints/4", error_number)
    assert error.status == expected_status
    assert os.strerror(error_number) in str(error)
    assert inspection.verify_run(workdir) == {}
    assert crossbeam.train(make_toy_config(steps=4), workdir).step == 4


@pytest.mark.parametrize(
    ("error_number", "expected_status"), [(errno.ENOTCONN, 75), (errno.EACCES, 1)]
)
def test_failed_restore_is_classified_and_writes_nothing(
    two_step_run, workdir, error_number, expected_status
):
    error = resume_with_os_error(workdir, "stat", workdir / "checkpoints/2/weights", error_number)
    assert error.status == expected_status
    assert read_directory_contents(workdir) == read_directory_contents(two_step_run)
    assert read_training_result(workdir) == read_training_result(two_step_run)
