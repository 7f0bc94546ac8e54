"""Volume segmentation, with a tiny UNet on volumes with a bright box and a dark one."""

import nibabel
import numpy as np
import pytest
from support.tiny_configs import make_volume_config
from support.trained_runs import train_unet

import crossbeam
from crossbeam.workloads import unet3d


@pytest.fixture(scope="module")
def unet_run(tmp_path_factory):
    return train_unet(tmp_path_factory)


@pytest.fixture(scope="module")
def case_scores(unet_run):
    return unet_run.per_example()


def test_per_example_has_a_named_row_for_each_case(case_scores):
    assert len(case_scores) == 3
    assert case_scores["example"].str.startswith("scan").all()


def test_dice_is_the_mean_over_classes_and_cases(unet_run, case_scores):
    expected = case_scores[["dice_bright", "dice_dark"]].mean(axis=None)
    assert unet_run.evaluate()["eval/dice"] == pytest.approx(expected)


def test_unet_segments_every_held_out_case(case_scores):
    assert case_scores["dice"].min() > 0.8


def test_slice_plot_shows_two_masks_along_three_axes(unet_run):
    assert len(unet_run.plot_slices().axes) == 6


def write_mask(path, voxels):
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(path)


@pytest.mark.parametrize(
    ("write_invalid_mask", "message"),
    [
        (lambda path, mask: None, "scan1.nii.gz has no mask"),
        (lambda path, mask: write_mask(path, mask[1:]), "labelsTr/scan1.nii.gz has shape"),
        (lambda path, mask: write_mask(path, mask * 4), "scan1.nii.gz has the unknown label"),
        (lambda path, mask: write_mask(path, mask / 2), "scan1.nii.gz has the label 0.5"),
        (
            lambda path, mask: path.write_bytes(b"\x1f\x8b\x08"),
            "scan1.nii.gz is not a complete gz file",
        ),
    ],
)
def test_invalid_mask_error_names_its_file(tmp_path, write_invalid_mask, message):
    config = make_volume_config(tmp_path)
    mask_path = tmp_path / "volumes/labelsTr/scan1.nii.gz"
    mask = nibabel.load(mask_path).get_fdata()
    mask_path.unlink()
    write_invalid_mask(mask_path, mask)
    with pytest.raises(crossbeam.InputError, match=message):
        crossbeam.train(config, tmp_path / "run")


def test_eval_cases_are_excluded_from_training(tmp_path):
    config = make_volume_config(tmp_path, data__eval=f"{tmp_path}/volumes/imagesTr/scan[14]*")
    (source,) = unet3d.SegmentationWorkload(config, {}).mixture()
    assert [prepared.case.name for prepared in source] == ["scan0", "scan2", "scan3", "scan5"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(21, 13, 30), (5, 16, 9)])
def test_dice_loss_matches_monai(shape):
    import monai
    import torch

    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2, *shape, 3))
    targets = np.eye(3)[rng.integers(0, 3, (2, *shape))]
    monai_loss = monai.losses.DiceLoss(False, softmax=True, smooth_nr=1e-6, smooth_dr=1e-6)
    expected = monai_loss(torch.tensor(logits).movedim(-1, 1), torch.tensor(targets).movedim(-1, 1))
    actual = unet3d.compute_dice_loss(logits, targets).mean()
    assert actual == pytest.approx(expected.item(), abs=1e-6)
