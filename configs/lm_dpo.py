"""DPO on a table of prompts, each with a chosen and a rejected response."""

from crossbeam.config import Config, Data, Optimizer


def get_config() -> Config:
    return Config(
        workload="lm_dpo",
        init_from="HuggingFaceTB/SmolLM2-135M-Instruct",
        epochs=1,
        batch_size=8,
        data=Data(text="prompt,chosen,rejected", seq_len=512),
        optimizer=Optimizer(lr=5e-6, beta2=0.999, schedule="linear", warmup=0.1),
    )
