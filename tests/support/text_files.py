"""Loads text files as a `TextDataset` does, without a workload."""

from crossbeam.data.text.dataset import TextDataset, TextDatasetConfig
from crossbeam.data.text.tokenization import ByteTokenizer
from crossbeam.storage.assets import Assets


def load_text(*patterns, tokenizer=None):
    """Returns the `TokenWindows` of the files that `patterns` name. By default, tokens are bytes."""
    config = TextDatasetConfig(eval=",".join(map(str, patterns)), seq_len=8)
    (windows,) = TextDataset(config, Assets(), tokenizer or ByteTokenizer()).load_eval_sources()
    return windows


def read_documents(*patterns):
    """Returns the text of each document in the files that `patterns` name."""
    return load_text(*patterns).tokens[:].tobytes().decode().split("\0")
