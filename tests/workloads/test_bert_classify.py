"""Text classification and regression with BERT."""

import pytest
from support.tiny_configs import make_table_config, resolve_workload
from support.trained_runs import train_text_classifier

import crossbeam


@pytest.fixture
def classifier_run(tmp_path_factory):
    return train_text_classifier(tmp_path_factory)


def test_classifier_reaches_full_accuracy(classifier_run):
    assert classifier_run.evaluate()["eval/accuracy"] == 1


def test_per_example_shows_class_names(classifier_run):
    assert set(classifier_run.per_example()["predicted"]) == {"Dog", "Fox"}


def test_predict_returns_the_class_name_of_one_text(classifier_run):
    assert classifier_run.predict("fox over") == "Fox"


def test_truncated_texts_are_evaluated_and_counted(classifier_run, tmp_path, caplog):
    path = tmp_path / "eval.csv"
    path.write_text(f"text,label\n{'long ' * 9},fox\nshort,Dog\n")
    assert classifier_run.evaluate(path)["eval/examples"] == 2
    assert "1 texts in 2 evaluation rows were truncated to 16 tokens" in caplog.text


def test_unknown_label_error_names_its_row(classifier_run, tmp_path):
    path = tmp_path / "eval.csv"
    path.write_text("text,label\na,Fox\nb,Cat\n")
    with pytest.raises(crossbeam.InputError, match="eval.csv line 3: the label 'Cat'"):
        classifier_run.evaluate(path)


def test_undeclared_header_is_rejected(tmp_path):
    config = make_table_config("bert_classify", tmp_path, data__text="0", data__label="3")
    with pytest.raises(crossbeam.InputError, match="set data.header=true"):
        crossbeam.train(config, tmp_path / "run")


def test_eval_table_is_excluded_from_training(tmp_path):
    config = make_table_config(
        "bert_classify", tmp_path, data__train=str(tmp_path), data__eval=f"{tmp_path}/dev.csv"
    )
    (tmp_path / "dev.csv").write_text("text,label\nfox new,Fox\ndog new,Dog\n")
    workload = resolve_workload(config)
    assert len(workload.mixture()[0]) == 96
    assert len(workload.eval_data()) == 2


@pytest.mark.slow
def test_fractional_labels_train_a_regression(tmp_path):
    config = make_table_config(
        "bert_classify", tmp_path, data__label="score", data__seq_len=16, steps=150
    )
    run = crossbeam.train(config, tmp_path / "run")
    assert run.evaluate()["eval/pearson"] > 0.9
    assert run.predict("fox a") > 1.2 > run.predict("dog a")
