"""A small vision transformer, for small images."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="vit",
        epochs=10,
        batch_size=64,
        data=Data(image_size=32, crop=0.7, shift=0.06, label_smoothing=0.1, workers=0),
        model=Model(layers=4, width=128, heads=4, mlp_width=256, patch=4, activation="gelu"),
        optimizer=Optimizer(
            name="muon",
            lr=5e-3,
            weight_decay=0.05,
            no_decay="_embedding",
            warmup=30,
            schedule="linear",
        ),
    )
