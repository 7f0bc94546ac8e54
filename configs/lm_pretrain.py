"""A pretraining recipe whose sizes and learning rates are derived from model.layers."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        scale="depth",
        device_batch=16,
        data=Data(seq_len=1024, tokenizer="openai-community/gpt2"),
        model=Model(
            layers=12,
            positions="rotary",
            norm="rms",
            activation="relu2",
            bias=False,
            tie_embeddings=False,
            qk_norm=True,
        ),
        optimizer=Optimizer(name="muon", beta2=0.95, schedule="trapezoid"),
    )
