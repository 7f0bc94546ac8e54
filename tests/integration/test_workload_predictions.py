"""`crossbeam predict`, as a subprocess, on a trained run of each kind."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from support.post_training import PROMPT_RESPONSE_PAIRS, write_jsonl
from support.processes import run_command
from support.trained_runs import train_chat_model, train_resnet, train_text_classifier, train_unet


def test_image_directory_gives_a_csv_of_labels_and_probabilities(tmp_path_factory):
    run = train_resnet(tmp_path_factory)
    stdout, _ = run_command(
        "predict", f"--workdir={run.workdir}", f"--input={run.config.data.train}/green"
    )
    header, *rows = (line.split(",") for line in stdout.splitlines())
    assert header == ["file", "label", "probability", "p(blue)", "p(green)", "p(red)"]
    assert [row[1] for row in rows] == ["green"] * 12


def test_text_table_gives_a_csv_of_labels_and_probabilities(tmp_path_factory, tmp_path):
    run = train_text_classifier(tmp_path_factory)
    input_path = tmp_path / "texts.tsv"
    input_path.write_text("id\tText\n1\tdog the\n2\tfox a\n")
    stdout, _ = run_command("predict", f"--workdir={run.workdir}", f"--input={input_path}")
    assert [line.split(",")[0] for line in stdout.splitlines()] == ["label", "Dog", "Fox"]
    assert "p(Fox)" in stdout


def test_prompt_table_gives_a_chat_response_for_each_row(tmp_path_factory, tmp_path):
    run = train_chat_model(tmp_path_factory)
    prompts = [{"prompt": prompt} for prompt, _ in PROMPT_RESPONSE_PAIRS]
    input_path = write_jsonl(tmp_path / "prompts.jsonl", prompts)
    output_path = tmp_path / "responses.jsonl"
    flags = [f"--input={input_path}", f"--out={output_path}", "--top_k=1"]
    run_command("predict", f"--workdir={run.workdir}", *flags)
    rows = pd.read_json(output_path, lines=True).to_numpy().tolist()
    assert list(map(tuple, rows)) == PROMPT_RESPONSE_PAIRS


def change_geometry(volume):
    """Returns `volume` at twice the resolution on one axis, with permuted and flipped axes."""
    voxels = volume.get_fdata().repeat(2, 0)
    upsampled = nibabel.Nifti1Image(voxels, volume.affine @ np.diag([0.5, 1, 1, 1]))
    return upsampled.as_reoriented([[2, -1], [0, 1], [1, -1]])


def load_first_case(run, subdirectory):
    return nibabel.load(run.workdir.parent / "volumes" / subdirectory / "scan0.nii.gz")


@pytest.fixture(scope="module")
def unet_run(tmp_path_factory):
    return train_unet(tmp_path_factory)


@pytest.fixture(scope="module")
def segmented_directory(unet_run, tmp_path_factory):
    """It holds in.nii, a scan with an unusual geometry, and the mask that the command wrote."""
    directory = tmp_path_factory.mktemp("segmented")
    change_geometry(load_first_case(unet_run, "imagesTr")).to_filename(directory / "in.nii")
    run_command("predict", f"--workdir={unet_run.workdir}", "--input=in.nii", cwd=directory)
    return directory


def test_mask_has_the_orientation_and_spacing_of_its_input(unet_run, segmented_directory):
    mask = nibabel.load(segmented_directory / "in_mask.nii.gz")
    scan = load_first_case(unet_run, "imagesTr")
    assert np.array_equal(mask.affine, change_geometry(scan).affine)
    assert np.array_equal(mask.get_fdata(), change_geometry(unet_run.predict(scan)).get_fdata())
    true_mask = change_geometry(load_first_case(unet_run, "labelsTr"))
    assert np.mean(mask.get_fdata() == true_mask.get_fdata()) > 0.97


def test_existing_mask_is_not_overwritten(unet_run, segmented_directory):
    args = ["predict", f"--workdir={unet_run.workdir}", "--input=in.nii"]
    _, stderr = run_command(*args, cwd=segmented_directory, status=2)
    assert "in_mask.nii.gz exists" in stderr
