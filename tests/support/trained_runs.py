"""Runs that several test files use. Each is trained once in a process, and must not be modified.

Each function takes pytest's `tmp_path_factory`.
"""

import functools

import numpy as np
import tokenizers

import crossbeam
from support.datasets import generate_text
from support.model_files import INPUT_TABLE, OUTPUT_TABLE, read_tensors, update_tensors
from support.post_training import make_chat_config, write_pair_conversations
from support.tiny_configs import (
    make_finetune_config,
    make_image_config,
    make_table_config,
    make_volume_config,
)
from support.tiny_models import write_llama_checkpoint

BIGRAM_CONTEXT_LENGTH = 32
# The bigram model's next token after each of these. Only "</s>" is an end token.
BIGRAM_SUCCESSORS = {"1": "2", "2": "<|end|>", "<|end|>": "3", "3": "</s>", "7": "8", "8": "7"}


def cache_per_process(create_run):
    """Like `functools.cache`, which can't hash a `tmp_path_factory`."""
    runs = []

    @functools.wraps(create_run)
    def get_run(tmp_path_factory):
        if not runs:
            runs.append(create_run(tmp_path_factory))
        return runs[0]

    return get_run


@cache_per_process
def train_resnet(tmp_path_factory):
    """Returns a run that classifies red, green and blue images."""
    directory = tmp_path_factory.mktemp("resnet")
    return crossbeam.train(make_image_config("resnet", directory, steps=60), directory / "run")


@cache_per_process
def train_unet(tmp_path_factory):
    """Returns a run that segments the boxes in the directory `volumes`, beside its workdir."""
    directory = tmp_path_factory.mktemp("unet")
    config = make_volume_config(directory, steps=120, model__channels=(8, 8), optimizer__lr=0.05)
    return crossbeam.train(config, directory / "run")


@cache_per_process
def train_text_classifier(tmp_path_factory):
    """Returns a run that labels a text "Fox" or "Dog", by its first word."""
    directory = tmp_path_factory.mktemp("classifier")
    config = make_table_config("bert_classify", directory, steps=120, data__seq_len=16)
    return crossbeam.train(config, directory / "run")


@cache_per_process
def train_chat_model(tmp_path_factory):
    """Returns a sharded run that has memorized `PROMPT_RESPONSE_PAIRS` as conversations."""
    directory = tmp_path_factory.mktemp("chat")
    config = make_chat_config(
        write_pair_conversations(directory / "chats.jsonl"),
        steps=120,
        model__ngrams=4,
        model__width=32,
        mesh__tensor=2,
        mesh__fsdp=2,
    )
    return crossbeam.train(config, directory / "run")


@cache_per_process
def create_bigram_run(tmp_path_factory):
    """Returns a run whose layers output zeros, and whose tables implement `BIGRAM_SUCCESSORS`."""
    directory = tmp_path_factory.mktemp("bigram")
    source = write_llama_checkpoint(
        directory / "source", max_position_embeddings=BIGRAM_CONTEXT_LENGTH
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tensors = {
        name: np.ones_like(array) if "norm" in name else np.zeros_like(array)
        for name, array in read_tensors(source).items()
    }
    for column, (token, successor) in enumerate(BIGRAM_SUCCESSORS.items()):
        tensors[INPUT_TABLE][tokenizer.token_to_id(token), column] = 1
        tensors[OUTPUT_TABLE][tokenizer.token_to_id(successor), column] = 20
    update_tensors(source, tensors)
    text_path = directory / "text.txt"
    text_path.write_text(generate_text(6000))
    return crossbeam.train(make_finetune_config(source, text_path), directory / "run")
