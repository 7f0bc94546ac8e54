"""Nothing that a run has trained on is scored as held out, however its data changes."""

import random
import shutil

import pytest
from support.tagged_data import (
    create_config,
    decode_source,
    describe_examples,
    find_tags,
    load_split,
    make_document,
    write_documents,
)
from support.tiny_configs import make_image_config, make_tiny_config, make_volume_config

import crossbeam
from crossbeam import InputError, workloads

# With a constant schedule, a resume may increase `steps`.
RESUMABLE_SETTINGS = {"optimizer__schedule": "constant", "model__layers": 1}


def change_random_file(rng, directory, kind, numbers_by_file):
    """Removes, adds or edits a file, and returns all files. Document numbers often repeat."""
    name = rng.choice("abcd")
    action = rng.choice(["remove", "replace", "edit"])
    if action == "remove" and name in numbers_by_file and len(numbers_by_file) > 2:
        del numbers_by_file[name]
    elif action == "edit" and name in numbers_by_file:
        numbers_by_file[name] = rng.sample(numbers_by_file[name], 8) + rng.sample(range(300), 6)
    else:
        numbers_by_file[name] = rng.choices(range(300), k=rng.randint(10, 25))
    shutil.rmtree(directory, ignore_errors=True)
    return [
        write_documents(directory / file_name, numbers, kind, rng)
        for file_name, numbers in sorted(numbers_by_file.items())
    ]


@pytest.mark.parametrize("kind", ["text", "store", "shards", "table", "chats"])
def test_trained_example_is_never_scored_after_random_data_changes(tmp_path, kind):
    nonempty_eval_count = 0
    for seed in range(12):
        rng = random.Random(seed)
        corpus = tmp_path / f"corpus{seed}"
        numbers_by_file = {name: rng.choices(range(300), k=20) for name in "bc"}
        all_trained = set()
        assets = None
        for _ in range(4):
            files = change_random_file(rng, corpus, kind, numbers_by_file)
            sources = [corpus, *rng.sample(files, rng.randint(0, 2))]
            changes = {"data__weights": (1,) * len(sources)}
            if rng.random() < 0.3:
                numbers = [*rng.sample(rng.choice(list(numbers_by_file.values())), 3), 300, 301]
                changes["data__eval"] = str(write_documents(tmp_path / "dev", numbers, kind, rng))
            else:
                changes["data__holdout"] = rng.choice([0.1, 0.3])
            config = create_config(kind, tmp_path, ",".join(map(str, sources)), **changes)
            trained, scored, assets = load_split(config, assets)
            all_trained |= trained
            assert trained
            assert not scored & all_trained, seed
            if scored:
                nonempty_eval_count += 1
    assert nonempty_eval_count > 30, "the property must not hold only because nothing is scored"


@pytest.mark.parametrize("kind", ["text", "shards", "table"])
def test_eval_set_equal_to_source_is_rejected(tmp_path, kind):
    first = write_documents(tmp_path / "a", range(10), kind)
    second = write_documents(tmp_path / "b", range(10, 20), kind)
    changes = {"data__weights": (1, 1), "data__eval": str(second)}
    with pytest.raises(InputError, match=f"data.eval={second} contains the content of {second}"):
        load_split(create_config(kind, tmp_path, f"{first},{second}", **changes))


def test_deleted_holdout_images_are_not_replaced_by_trained_ones(tmp_path):
    config = make_image_config("resnet", tmp_path)
    original = workloads.resolve_workload(config)
    expected_trained, scored = describe_examples(original)
    for name in scored:
        (tmp_path / name).unlink()
    trained, scored = describe_examples(workloads.create_workload(config, original.assets))
    assert set(trained) == set(expected_trained)
    assert not scored


def test_deleted_holdout_volumes_are_not_replaced_by_trained_ones(tmp_path):
    config = make_volume_config(tmp_path)
    original = workloads.resolve_workload(config)
    expected_trained, scored = describe_examples(original)
    for name in scored:
        for path in tmp_path.glob(f"volumes/*/{name}*"):
            path.unlink()
    config.data.spacing = (0.5, 1.0, 1.0)  # This changes the preprocessed voxels.
    trained, scored = describe_examples(workloads.create_workload(config, original.assets))
    assert set(trained) == set(expected_trained)
    assert not scored


@pytest.fixture(scope="module")
def text_config(tmp_path_factory):
    """A config for two files, with the documents 0 to 39 and 100 to 139."""
    corpus = tmp_path_factory.mktemp("text_run") / "corpus"
    write_documents(corpus / "a", range(40))
    write_documents(corpus / "b", range(100, 140))
    return make_tiny_config(corpus, steps=1, **RESUMABLE_SETTINGS)


@pytest.fixture(scope="module")
def text_run(tmp_path_factory, text_config):
    return crossbeam.train(text_config, tmp_path_factory.mktemp("text_run") / "run")


@pytest.mark.parametrize("start_mode", ["resume", "branch_from", "init_from"])
def test_holdout_excludes_trained_text_after_last_file_is_removed(
    tmp_path, text_config, text_run, start_mode
):
    write_documents(tmp_path / "corpus/a", [*range(40), 500])
    config = make_tiny_config(tmp_path / "corpus", steps=2, **RESUMABLE_SETTINGS)
    if start_mode == "resume":
        shutil.copytree(text_run.workdir, tmp_path / "run")
    else:
        setattr(config, start_mode, str(text_run.workdir))
    run = crossbeam.train(config, tmp_path / "run", allow_change="data.train")
    scored = find_tags(decode_source(run.workload.eval_data()))
    assert "<500.1>" in scored
    assert not scored & load_split(text_config).trained
    assert run.evaluate()["eval/loss"] == pytest.approx(run.metrics["eval/loss"].iloc[-1])


def test_resume_rejects_eval_set_that_was_entirely_trained_on(tmp_path, text_run):
    shutil.copytree(text_run.workdir, tmp_path / "run")
    eval_file = write_documents(tmp_path / "dev", range(5))
    config = make_tiny_config(
        text_run.config.data.train, steps=2, data__eval=str(eval_file), **RESUMABLE_SETTINGS
    )
    with pytest.raises(InputError, match=r"all of data\.eval=.*dev\.jsonl has been trained on"):
        crossbeam.train(config, tmp_path / "run", allow_change="data.train")


def test_evaluate_counts_trained_documents_and_tokens(tmp_path, text_run, caplog):
    scores = text_run.evaluate(write_documents(tmp_path / "subset", [3, 900, 5, 101, 901]))
    expected_tokens = sum(len(make_document(number)) + 1 for number in (3, 5, 101))
    assert "(3 of 5 documents)" in caplog.text
    assert scores["eval/trained_documents"] == 3
    assert scores["eval/trained_tokens"] == expected_tokens


def test_evaluate_reports_no_count_for_untrained_documents(tmp_path, text_run):
    scores = text_run.evaluate(write_documents(tmp_path / "subset", [900, 901]))
    assert "eval/trained_tokens" not in scores


def test_evaluate_counts_trained_rows_after_training_data_is_deleted(tmp_path, caplog):
    train_file = write_documents(tmp_path / "train", range(20), "table")
    config = create_config("table", tmp_path, train_file, steps=1)
    trained = load_split(config).trained
    run = crossbeam.train(config, tmp_path / "run")
    train_file.unlink()
    scores = run.evaluate(write_documents(tmp_path / "subset", range(10, 25), "table"))
    expected_count = len(trained & {f"<{number}.0>" for number in range(10, 25)})
    assert f"{expected_count} of 15 rows" in caplog.text
    assert scores["eval/trained_rows"] == expected_count
    assert scores["eval/examples"] == 15
