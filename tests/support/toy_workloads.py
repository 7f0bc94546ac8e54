"""Small workloads that use the `Workload` methods that a language model doesn't."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import crossbeam
from crossbeam.config import Optimizer, override


class PointSource:
    """Random points with a linear target. Each index that is read is appended to `reads`."""

    def __init__(self, size, reads=None):
        self.size = size
        self.reads = [] if reads is None else reads
        self.fingerprint = str(size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        x = np.random.default_rng(index).normal(size=8).astype(np.float32)
        return {"x": x, "y": x[0] - 2 * x[1], "index": np.float32(index)}


class ToyMlp(nnx.Module):
    """A two-layer MLP with one output. `batch_norm` adds both BatchNorm and dropout."""

    def __init__(self, rngs, batch_norm=False):
        self.hidden = nnx.Linear(8, 16, rngs=rngs)
        self.out = nnx.Linear(16, 1, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs) if batch_norm else None
        self.dropout = nnx.Dropout(0.1, rngs=rngs) if batch_norm else None

    def __call__(self, x):
        x = self.hidden(x)
        if self.norm:
            x = self.dropout(self.norm(x))
        return self.out(nnx.relu(x))[..., 0]


class RegressionWorkload(crossbeam.Workload):
    """Fits `PointSource` with a squared error, and logs the mean example index."""

    def model(self, rngs):
        return ToyMlp(rngs)

    def train_data(self):
        return PointSource(20)

    def eval_data(self):
        return PointSource(13)

    def loss(self, model, batch):
        return {"loss": jnp.square(model(batch["x"]) - batch["y"]), "index": batch["index"]}


class AugmentedWorkload(RegressionWorkload):
    """Adds BatchNorm, dropout, a random transform, and a loss term with unequal weights."""

    def model(self, rngs):
        return ToyMlp(rngs, batch_norm=True)

    def transform(self, example, rng, training):
        if not training:
            return example
        return example | {"x": example["x"] + rng.normal(0, 0.1, 8).astype(np.float32)}

    def loss(self, model, batch):
        errors = model(batch["x"]) - batch["y"]
        odd_weights = batch["index"] % 2
        return {
            "loss/all": jnp.square(errors),
            "loss/odd": crossbeam.Sum(jnp.abs(errors) * odd_weights, odd_weights),
        }


class OnPolicyWorkload(RegressionWorkload):
    """Calls the model on the host, a number of times that depends on the example."""

    def prepare(self, model, examples):
        def blend_target(example):
            call_count = 1 + int(example["index"]) % 3
            predictions = [float(model(example["x"])) for _ in range(call_count)]
            return example | {"y": np.float32(0.9 * example["y"] + 0.1 * predictions[-1])}

        return list(map(blend_target, examples))

    def evaluate(self, model, example):
        return {"loss": (float(model(example["x"])) - example["y"]) ** 2, "index": example["index"]}


def make_toy_config(workload=RegressionWorkload, **changes):
    """Returns a ten-step config. In the names of `changes`, two underscores stand for a dot."""
    optimizer = Optimizer(lr=0.02, schedule="constant")
    config = crossbeam.Config(workload, steps=10, batch_size=8, log_every=1, optimizer=optimizer)
    return override(config, {name.replace("__", "."): value for name, value in changes.items()})


def make_variant_config(**methods):
    """Returns a toy config whose workload is `RegressionWorkload` with `methods` replaced."""
    return make_toy_config(type("Variant", (RegressionWorkload,), methods))
