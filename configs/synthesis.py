"""Trains CrossBeam's search policy for spreadsheet formulas, on a curriculum of generated tasks."""

from crossbeam.config import Config, Data, Model, Optimizer


def get_config() -> Config:
    return Config(
        workload="synthesis",
        steps=2000,
        batch_size=16,
        eval_every=0,
        data=Data(weights=(3, 1, 0), curriculum=((100, (2, 2, 1)), (400, (2, 3, 3)))),
        model=Model(width=64),
        optimizer=Optimizer(
            name="muon", lr=0.01, adam_lr=4e-3, weight_decay=0.02, warmup=30, schedule="linear"
        ),
    )
