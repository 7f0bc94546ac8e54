"""Reads the token stream that a language model trains on."""

import numpy as np

from support.tiny_configs import resolve_workload


def read_training_tokens(config):
    """Returns the first source's tokens, without padding or the overlap between its examples."""
    source = resolve_workload(config).mixture()[0]
    targets = [source[index][1:] for index in range(len(source))]
    tokens = np.concatenate([source[0][:1], *targets])
    return tokens[tokens >= 0].tolist()
