"""2D tensor parallelism: each weight matrix and each activation is sharded over a 2 x 2 grid."""

import crossbeam


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("gpt2_small")
    config.mesh.extra = (("rows", 2), ("columns", 2))
    config.mesh.rules = (
        ("embed", ("rows",)),
        ("heads", ("columns",)),
        ("mlp", ("columns",)),
        ("vocab", ("columns",)),
    )
    return config
