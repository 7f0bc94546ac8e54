"""The preprocessing of a segmentation case in the KiTS directory layout."""

import nibabel
import numpy as np
import pytest

from crossbeam.data.volume import nifti, segmentation_dataset


@pytest.fixture
def kits_directory(tmp_path):
    """One case whose intensity increases along a first axis that is stored reversed."""
    case_directory = tmp_path / "case_00000"
    case_directory.mkdir()
    ramp = np.broadcast_to(np.arange(8.0)[:, None, None], (8, 4, 4))
    affine = np.diag([-1.0, 1, 1, 1])
    nibabel.Nifti1Image(100 * ramp, affine).to_filename(case_directory / "imaging.nii.gz")
    mask = (ramp > 3).astype(float)
    nibabel.Nifti1Image(mask, affine).to_filename(case_directory / "segmentation.nii.gz")
    return tmp_path


def assert_case_is_prepared(directory):
    cases = segmentation_dataset.find_cases([str(directory)])
    (prepared,) = segmentation_dataset.prepare_cases(cases, (2, 1, 1), (0, 500, 50, 100))
    np.testing.assert_allclose(prepared.load_image()[:, 0, 0, 0], [4.5, 4, 2, 0])
    assert prepared.load_mask()[:, 0, 0].tolist() == [1, 1, 0, 0]


def test_case_is_reoriented_resampled_and_clipped(kits_directory):
    assert_case_is_prepared(kits_directory)


def test_second_preparation_reads_the_cache(kits_directory, monkeypatch):
    assert_case_is_prepared(kits_directory)
    monkeypatch.delattr(nifti, "preprocess_volume")
    assert_case_is_prepared(kits_directory)
