"""A small 3D UNet, for small volumes such as the Decathlon's hippocampus, on a CPU."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="unet3d",
        steps=400,
        batch_size=2,
        data=Data(patch=(32, 48, 32), flip="sideways", holdout=0.2),
        model=Model(channels=(16, 32, 64, 64)),
        optimizer=Optimizer(name="muon", lr=0.01, weight_decay=0.05, warmup=20, schedule="linear"),
    )
