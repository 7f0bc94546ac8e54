"""A 1.1B model in the shape of Llama 3.2 1B, with SmolLM2's tokenizer, on 21 billion tokens."""

from crossbeam.config import Config, Data, Mesh, Model, Optimizer


def get_config() -> Config:
    return Config(
        steps=20_000,
        batch_size=512,
        device_batch=8,
        data=Data(seq_len=2048, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct"),
        model=Model(
            layers=16,
            width=2048,
            heads=32,
            kv_heads=8,
            mlp_width=8192,
            vocab_size=49_152,
            positions="rotary",
            rotary_base=500_000,
            norm="rms",
            activation="silu",
            gated=True,
            bias=False,
        ),
        optimizer=Optimizer(lr=4e-4, beta2=0.95, weight_decay=0.1, warmup=1000, final_scale=0.1),
        mesh=Mesh(fsdp=0),
    )
