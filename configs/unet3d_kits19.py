"""MLPerf's 3D UNet on KiTS19. An epoch of its 168 training volumes is 84 steps."""

from crossbeam.config import Config, Data, Model, Optimizer, Stop


def get_config() -> Config:
    return Config(
        workload="unet3d",
        epochs=4000,
        batch_size=2,
        eval_every=20 * 84,
        data=Data(
            patch=(128, 128, 128),
            spacing=(1.2, 1.2, 1.6),
            intensity=(-79, 304, 101, 76.9),
            flip="all",
            holdout=0.2,
            workers=4,
        ),
        model=Model(channels=(32, 64, 128, 256, 320, 320)),
        optimizer=Optimizer(name="sgd", lr=0.8, clip=0, warmup=200 * 84, schedule="constant"),
        stop=Stop(target=0.908, floor=1e-6),
    )
