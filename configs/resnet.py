"""A small ResNet, which learns MNIST in about a minute on a laptop."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="resnet",
        epochs=8,
        batch_size=64,
        data=Data(image_size=64, crop=0.7, shift=0.06, label_smoothing=0.1, workers=0),
        model=Model(width=32, channels=(32, 64, 128), depths=(1, 1, 1)),
        optimizer=Optimizer(name="muon", lr=0.02, weight_decay=0.05, warmup=20, schedule="linear"),
    )
