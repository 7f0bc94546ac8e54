"""Image classification, with a tiny ResNet on images of one color each."""

import numpy as np
import pytest
from support.runs import read_training_result
from support.tiny_configs import make_image_config, resolve_workload
from support.trained_runs import train_resnet

import crossbeam


@pytest.fixture
def resnet_run(tmp_path_factory):
    return train_resnet(tmp_path_factory)


def test_resnet_reaches_full_accuracy(resnet_run):
    assert resnet_run.evaluate()["eval/accuracy"] == 1


def test_predict_returns_the_class_name_of_an_array(resnet_run):
    blue_image = np.full((9, 20, 3), [30, 30, 200], np.uint8)
    assert resnet_run.predict(blue_image)["label"].tolist() == ["blue"]


# Three red images, of which the last is mislabelled.
MISLABELLED_DATA = {
    "image": np.full((3, 8, 8, 3), [200, 30, 30], np.uint8),
    "label": ["red", "red", "blue"],
}


def test_confusion_plot_counts_labels_and_predictions(resnet_run):
    (matrix_image,) = resnet_run.plot_confusion(MISLABELLED_DATA).axes[0].images
    assert matrix_image.get_array().tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 2]]


def test_mistakes_plot_shows_only_misclassified_images(resnet_run):
    figure = resnet_run.plot_mistakes(data=MISLABELLED_DATA)
    assert [axes.get_title() for axes in figure.axes] == ["blue, predicted as\nred"]


def test_unknown_class_error_names_its_file(resnet_run, tmp_path):
    make_image_config("resnet", tmp_path)
    (tmp_path / "images/red").rename(tmp_path / "images/rose")
    with pytest.raises(crossbeam.InputError, match="rose/0.png: the label 'rose'"):
        resnet_run.evaluate(tmp_path / "images")


def test_numeric_directory_names_are_distinct_classes(tmp_path):
    config = make_image_config("resnet", tmp_path)
    for old_name, new_name in ("red", "1.10"), ("green", "1.1"), ("blue", "007"):
        (tmp_path / "images" / old_name).rename(tmp_path / "images" / new_name)
    workload = resolve_workload(config)
    assert workload.task.class_names == ["1.1", "1.10", "007"]
    assert {example["label"] for example in workload.mixture()[0]} == {0, 1, 2}


@pytest.fixture(scope="module")
def mixup_runs(tmp_path_factory):
    """Two runs with mixup, which differ only in `data.workers`."""
    directory = tmp_path_factory.mktemp("mixup")
    config = make_image_config("resnet", directory, data__mixup=1.0, data__shift=0.0, steps=3)
    runs = []
    for worker_count in 1, 3:
        config.data.workers = worker_count
        runs.append(crossbeam.train(config, directory / f"run{worker_count}"))
    return runs


def test_worker_count_does_not_change_the_result(mixup_runs):
    serial_run, parallel_run = mixup_runs
    assert read_training_result(serial_run.workdir) == read_training_result(parallel_run.workdir)


def test_mixup_blends_images_by_the_label_weights(mixup_runs):
    one_hot = np.eye(3)
    for step in 1, 2, 3:
        for example in mixup_runs[0].batch(step):
            weight = example["share"]
            targets = (1 - weight) * one_hot[example["label"]] + weight * one_hot[example["other"]]
            # The classes are in alphabetical order: blue, green, red.
            channel_means = example["image"].mean((0, 1))[::-1]
            np.testing.assert_allclose(channel_means, 30 + 170 * targets, atol=12)


def test_stablehlo_export_matches_the_model(resnet_run, tmp_path):
    assert resnet_run.export("stablehlo", tmp_path / "stablehlo") < 1e-4


def test_hf_round_trip_preserves_weights_and_batch_statistics(resnet_run, tmp_path):
    assert resnet_run.export("hf", tmp_path / "hf") < 1e-4
    config = make_image_config("resnet", tmp_path, init_from=tmp_path / "hf", steps=0)
    imported_run = crossbeam.train(config, tmp_path / "run")
    for path, expected in resnet_run.weights.items():
        np.testing.assert_array_equal(imported_run.weights[path], expected, err_msg=path)
