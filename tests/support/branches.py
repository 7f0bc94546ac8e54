"""The parent run that the tests of `branch_from` share."""

import crossbeam
from support.tiny_configs import make_tiny_config

# With these settings a step doesn't depend on the run's length, but does on all of its state.
PARENT_SETTINGS = {
    "optimizer__schedule": "constant",
    "optimizer__warmup": 2,
    "optimizer__name": "muon",
    "model__dropout": 0.1,
}


def make_branch_config(text, **changes):
    """Returns a tiny config for the text file `text`, with `PARENT_SETTINGS` and `changes`."""
    return make_tiny_config(text, **PARENT_SETTINGS | changes)


def train_parent(workdir, text):
    """Trains 12 steps on the file `text`, and returns the workdir. It keeps steps 4, 8 and 12."""
    config = make_branch_config(
        text, checkpoint__keep_every=4, checkpoint__keep=1, checkpoint__every=1
    )
    return crossbeam.train(config, workdir).workdir
