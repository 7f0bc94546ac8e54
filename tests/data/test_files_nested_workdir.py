"""A run's own files are not listed as data."""

import pytest
from support.datasets import generate_text
from support.tiny_configs import make_tiny_config

import crossbeam


@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_run_resumes_with_workdir_inside_data_directory(tmp_path, pattern):
    (tmp_path / "a.txt").write_text(generate_text(900))
    for steps in 2, 4:
        config = make_tiny_config(
            f"{tmp_path}{pattern}", steps=steps, optimizer__schedule="constant"
        )
        run = crossbeam.train(config, tmp_path / "runs/a")
    assert run.step == 4
