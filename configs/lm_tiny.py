"""A byte-level language model that trains in seconds on a CPU."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        steps=150,
        batch_size=32,
        data=Data(seq_len=64),
        model=Model(
            layers=2,
            width=64,
            heads=4,
            positions="rotary",
            norm="rms",
            activation="relu2",
            bias=False,
            tie_embeddings=False,
            init="zero_outputs",
            ngrams=4,
            ngram_buckets=8192,
        ),
        optimizer=Optimizer(name="muon", lr=0.02, adam_lr=0.03, schedule="trapezoid"),
    )
