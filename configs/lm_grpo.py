"""GRPO on a table of prompts. A config file adds grpo.reward; see examples/rewarded_sums.py."""

from crossbeam.config import Config, Data, Optimizer


def get_config() -> Config:
    return Config(
        workload="lm_grpo",
        init_from="HuggingFaceTB/SmolLM2-135M-Instruct",
        steps=200,
        batch_size=4,
        data=Data(text="prompt", seq_len=512),
        optimizer=Optimizer(lr=5e-6, beta2=0.999, schedule="constant", warmup=10),
    )
