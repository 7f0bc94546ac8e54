"""Pretrains BERT at its tiny size, in a minute on a CPU."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="bert_pretrain",
        steps=1000,
        batch_size=32,
        data=Data(seq_len=32, tokenizer="google-bert/bert-base-uncased"),
        model=Model(layers=2, width=128, heads=2, activation="gelu", norm_eps=1e-12),
        optimizer=Optimizer(
            name="lamb",
            lr=0.008,
            eps=1e-6,
            weight_decay=0.01,
            warmup=50,
            schedule="polynomial",
            power=1,
        ),
    )
