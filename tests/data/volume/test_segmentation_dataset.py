"""Every mask must belong to a scan, and be aligned with it."""

import nibabel
import numpy as np
import pytest
from support.tiny_configs import make_volume_config, resolve_workload

from crossbeam import InputError


def test_displaced_mask_is_rejected(tmp_path):
    config = make_volume_config(tmp_path)
    mask_path = tmp_path / "volumes/labelsTr/scan1.nii.gz"
    displaced_affine = np.eye(4)
    displaced_affine[0, 3] = 6
    voxels = nibabel.load(mask_path).get_fdata()
    nibabel.Nifti1Image(voxels, displaced_affine).to_filename(mask_path)
    with pytest.raises(InputError, match="scan1.nii.gz lies up to 6 mm from its volume"):
        resolve_workload(config).mixture()


def test_mask_without_scan_is_rejected(tmp_path):
    config = make_volume_config(tmp_path)
    (tmp_path / "volumes/imagesTr/scan1.nii.gz").unlink()
    with pytest.raises(InputError, match="scan1.nii.gz is neither"):
        resolve_workload(config).mixture()
