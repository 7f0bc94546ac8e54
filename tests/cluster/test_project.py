import pytest
from support.sample_project import INCLUDED_FILES, SECRET_FILES, read_project, write_project

from crossbeam import InputError


@pytest.fixture(scope="module", params=[True, False], ids=["git", "no_git"])
def project(request, tmp_path_factory):
    return read_project(write_project(tmp_path_factory.mktemp("project"), use_git=request.param))


def test_unignored_files_are_included_even_if_uncommitted(project):
    assert set(project.contents) == set(INCLUDED_FILES)


def test_secrets_are_detected_by_name_or_content(project):
    assert set(project.secret_names) == set(SECRET_FILES)


def test_excluded_paths_are_the_topmost_ones(project):
    assert project.list_excluded_paths() == ["data/old.log", "env", "keys", "scratch"]


@pytest.fixture
def oversized_file(tmp_path, monkeypatch):
    """A file that puts the project in `tmp_path` over the size limit."""
    monkeypatch.setattr("crossbeam.cluster.project.MAX_TOTAL_BYTES", 10**6)
    path = write_project(tmp_path) / "data/dump.txt"
    path.write_bytes(bytes(3 * 10**6))
    return str(path)


def test_oversized_project_is_rejected_with_its_largest_files(tmp_path, oversized_file):
    with pytest.raises(InputError, match=r"the largest are data/dump.txt \(3 MB\)"):
        read_project(tmp_path)


def test_data_is_excluded_if_it_makes_the_project_oversized(tmp_path, oversized_file):
    project = read_project(tmp_path, data_paths=[oversized_file])
    assert not project.contains_data(oversized_file)
