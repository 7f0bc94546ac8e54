"""BERT-large with MLPerf's reference settings for a batch of 256.

MLPerf starts from its reference checkpoint. Pass that as init_from, in Hugging Face format.
"""

from crossbeam.config import Config, Data, Model, Optimizer, Stop


def get_config() -> Config:
    return Config(
        workload="bert_pretrain",
        steps=13_700,
        batch_size=256,
        device_batch=32,
        eval_every=586,
        data=Data(seq_len=512, tokenizer="google-bert/bert-base-uncased"),
        model=Model(
            layers=24, width=1024, heads=16, activation="gelu", norm_eps=1e-12, dropout=0.1
        ),
        optimizer=Optimizer(
            name="lamb",
            lr=3.5e-4,
            beta2=0.999,
            eps=1e-6,
            weight_decay=0.01,
            schedule="polynomial",
            power=1,
        ),
        stop=Stop(target=0.72),
    )
