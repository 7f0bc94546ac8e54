"""A custom workload: crossbeam train --config=examples/spirals.py --workdir=DIR"""

import jax
import numpy as np
import optax
from flax import nnx

import crossbeam


def generate_spirals(count: int, seed: int) -> dict[str, np.ndarray]:
    """Returns `count` noisy points on three spiral arms, each labelled with its arm."""
    rng = np.random.default_rng(seed)
    arm = rng.integers(3, size=count)
    radius = rng.uniform(0.2, 2, count)
    angle = 2.5 * radius + 2 * np.pi * arm / 3 + rng.normal(0, 0.25, count)
    return {"point": np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1), "arm": arm}


class Spirals(crossbeam.Workload):
    metric = "eval/accuracy"
    mode = "max"

    def model(self, rngs: nnx.Rngs) -> nnx.Module:
        width = self.config.model.width
        return nnx.Sequential(
            nnx.Linear(2, width, rngs=rngs),
            nnx.relu,
            nnx.Linear(width, width, rngs=rngs),
            nnx.relu,
            nnx.Linear(width, 3, rngs=rngs),
        )

    def train_data(self) -> dict[str, np.ndarray]:
        return generate_spirals(4000, seed=0)

    def eval_data(self) -> dict[str, np.ndarray]:
        return generate_spirals(500, seed=1)

    def loss(self, model: nnx.Sequential, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
        logits = model(batch["point"]).astype("float32")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["arm"])
        return {"loss": losses, "accuracy": logits.argmax(-1) == batch["arm"]}  # Per example.


def get_config() -> crossbeam.Config:
    config = crossbeam.Config(Spirals, steps=500, batch_size=64, eval_every=100)
    config.optimizer.lr = 0.01
    return config
