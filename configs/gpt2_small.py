"""GPT-2's 124M model, on 10 billion tokens. A device batch of 64 fits an 80 GB GPU."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        steps=19_000,
        batch_size=512,
        device_batch=64,
        data=Data(seq_len=1024, tokenizer="openai-community/gpt2"),
        model=Model(layers=12, width=768, heads=12, vocab_size=50_304),
        optimizer=Optimizer(lr=6e-4, beta2=0.95, weight_decay=0.1, warmup=700, final_scale=0.1),
    )
