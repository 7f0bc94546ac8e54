"""Group relative policy optimization."""

import copy
import random

import pytest
from support.datasets import write_table
from support.post_training import resume_from_step
from support.runs import read_metrics, read_training_result
from support.tiny_configs import make_tiny_config

import crossbeam


def reward_first_digit(completion, row):
    return completion == row["prompt"][0]


def make_grpo_config(directory, **changes):
    """Pretrains a model that writes a random digit after "=", and returns a config to tune it."""
    rng = random.Random(0)
    text_path = directory / "digits.txt"
    text_path.write_text(
        "".join(f"{rng.randrange(1000):03}={rng.randrange(4)}" for _ in range(900))
    )
    shared_settings = {"data__seq_len": 8, "batch_size": 16, "model__init": "gpt2"}
    pretraining_config = make_tiny_config(text_path, steps=30, **shared_settings)
    pretrained = crossbeam.train(pretraining_config, directory / "pretrained")
    prompts = [[f"{number:03}="] for number in range(400)]
    return make_tiny_config(
        write_table(directory / "prompts.csv", prompts, "prompt"),
        **shared_settings,
        **changes,
        workload="lm_grpo",
        init_from=str(pretrained.workdir),
        data__text="prompt",
        data__holdout=0.1,
        grpo__reward=reward_first_digit,
        grpo__max_tokens=1,
    )


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return make_grpo_config(tmp_path_factory.mktemp("grpo"), steps=6, checkpoint__every=3)


def test_resume_samples_the_same_completions(config, tmp_path):
    run = crossbeam.train(config, tmp_path / "run")
    assert len({row["train/reward"] for row in read_metrics(run.workdir)}) > 2
    resumed_workdir = resume_from_step(config, run.workdir, tmp_path / "resumed", 3)
    assert read_training_result(resumed_workdir) == read_training_result(run.workdir)


def test_non_numeric_reward_is_rejected(config, tmp_path):
    config = copy.deepcopy(config)
    config.grpo.reward = lambda completion, row: None
    with pytest.raises(crossbeam.InputError, match="gave None"):
        crossbeam.train(config, tmp_path)


@pytest.mark.slow
def test_training_increases_the_held_out_reward_for_three_seeds(tmp_path):
    config = make_grpo_config(tmp_path, steps=150, optimizer__lr=0.003)
    for seed in range(3):
        config.seed = seed
        metrics = read_metrics(crossbeam.train(config, tmp_path / f"seed{seed}").workdir)
        initial_reward = metrics[0]["train/reward"]
        final_reward = metrics[-1]["eval/reward"]
        print(initial_reward, final_reward)  # docs/performance.md reports these.
        assert initial_reward < 0.4
        assert final_reward > 0.7
