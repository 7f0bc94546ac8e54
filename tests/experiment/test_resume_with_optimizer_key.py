"""A PRNG key in a custom optimizer's state is saved and restored."""

import optax
from support.runs import read_training_result
from support.toy_workloads import make_toy_config

import crossbeam


def train_with_noisy_sgd(workdir, steps):
    optimizer = optax.noisy_sgd(0.01, key=0)
    crossbeam.train(
        make_toy_config(steps=steps, eval_every=3, optimizer__custom=optimizer), workdir
    )


def test_optimizer_with_prng_key_resumes_bitwise(tmp_path):
    train_with_noisy_sgd(tmp_path / "uninterrupted", steps=6)
    train_with_noisy_sgd(tmp_path / "resumed", steps=3)
    train_with_noisy_sgd(tmp_path / "resumed", steps=6)
    expected = read_training_result(tmp_path / "uninterrupted")
    assert read_training_result(tmp_path / "resumed") == expected
