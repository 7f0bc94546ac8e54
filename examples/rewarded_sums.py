"""GRPO with a custom reward, for a table with the columns `prompt` and `answer`."""

import re
from typing import Any

import crossbeam


def compute_reward(completion: str, row: dict[str, Any]) -> float:
    """Returns 1 if the last number in `completion` is the row's answer, and otherwise 0."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(row["answer"])])


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("lm_grpo")
    config.grpo.reward = compute_reward
    return config
