"""ViT-B/16 from scratch with LAMB, for a data set of ImageNet's size."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="vit",
        epochs=300,
        batch_size=2048,
        device_batch=256,
        eval_every=5000,
        data=Data(
            image_size=224,
            crop=0.08,
            flip="sideways",
            mixup=0.8,
            label_smoothing=0.1,
            holdout=0.01,
            workers=0,
        ),
        model=Model(layers=12, width=768, heads=12, patch=16, activation="gelu"),
        optimizer=Optimizer(
            name="lamb",
            lr=3e-3,
            beta2=0.999,
            eps=1e-6,
            weight_decay=0.02,
            no_decay="_embedding",
            warmup=3000,
        ),
    )
