"""3D tensor parallelism on a 2 x 2 x 2 cube: each axis of a matmul gets one mesh axis.

Without "depth" in the rule for "embed", weights are replicated along it, which is the 2.5D layout.
"""

import crossbeam


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("gpt2_small")
    config.mesh.extra = (("depth", 2), ("rows", 2), ("columns", 2))
    config.mesh.rules = (
        ("batch", ("data", "depth")),
        # An activation already shards its batch over "depth", so this applies to weights only.
        ("embed", ("rows", "depth")),
        ("heads", ("columns",)),
        ("mlp", ("columns",)),
        ("vocab", ("columns",)),
    )
    return config
