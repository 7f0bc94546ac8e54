"""Fine-tunes an encoder on multiple choice. data.text names the prompt, then each choice."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="bert_choice",
        init_from="FacebookAI/roberta-base",
        epochs=3,
        batch_size=16,
        data=Data(seq_len=128, label="label"),
        model=Model(dropout=0.1),
        optimizer=Optimizer(lr=2e-5, beta2=0.999, schedule="linear", warmup=20),
    )
