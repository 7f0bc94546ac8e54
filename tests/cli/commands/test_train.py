import pytest
from support.runs import read_directory_contents
from support.tiny_configs import build_train_args

from crossbeam import InputError, cli


@pytest.mark.parametrize(
    ("arg", "expected_message"),
    [
        ("--config.optimizer.lrr=1", "no field optimizer.lrr; did you mean optimizer.lr?"),
        ("--config.lr=1", "did you mean optimizer.lr?"),
        ("--steps=1", "did you mean --config.steps?"),
        ("--config.steps=many", "--config.steps=many"),
        ("--config.batch_size=0", "batch_size must be at least 1, not 0"),
        ("--config.batch_size=12", "is not divisible by 8 devices x 1 microbatches; use 8 or 16"),
        ("--config.optimizer.name=Adam", "did you mean adamw?"),
        ("--config.optimizer.lr=nan", "optimizer.lr must be a finite number"),
        ("--config.model.heads=3", "model.width=16 is not divisible by model.heads=3"),
        ("--config.data.train=", "set --config.data.train"),
        ("--config.data.seq_len=9000", "too short: 6000 tokens"),
        ("--config.data.eval=absent/*.txt", "no such file or directory"),
        ("--config.data.weights=1,2", "2 weights for 1 source"),
        ("--config.data.tokenizer=./absent.json", "absent.json"),
        ("--config.checkpoint.metric=loos", "did you mean eval/loss?"),
        ("--config.optimizer.frozen=absent", "matches none of"),
        ("--config.optimizer.no_decay=bias", "no_decay=bias has no effect"),
        ("--config=lm_tinny", "did you mean lm_tiny?"),
        ("--allow_change=sed", "did you mean seed?"),
        ("--workdir=az://bucket/run", "az:// is not supported"),
        ("--workdir=runs[1]", "a path with [ in it"),
        ("stray", "unexpected argument"),
    ],
)
def test_invalid_argument_is_rejected_before_anything_is_written(
    tmp_path, text, arg, expected_message
):
    with pytest.raises(InputError) as exception_info:
        cli.run_command([*build_train_args(tmp_path / "run", text), arg])
    assert expected_message in str(exception_info.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("file_name", ["thesis.tex", "config.json", "run.json"])
def test_workdir_with_unrelated_file_is_rejected_and_unchanged(tmp_path, text, file_name):
    (tmp_path / file_name).write_text("{}")
    with pytest.raises(InputError, match=f"holds {file_name} and no run"):
        cli.run_command(build_train_args(tmp_path, text))
    assert read_directory_contents(tmp_path) == {file_name: b"{}"}
