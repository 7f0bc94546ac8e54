"""Builds chat data, templates and tokenizers, and decodes a chat workload's examples."""

import functools
import importlib.util
import itertools
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import tokenizers

from support.tiny_configs import make_tiny_config, resolve_workload

BOS = "<|bos|>"
EOS = "<|eos|>"
SPECIAL_TOKEN_PATTERN = re.compile(
    r"<[^<>\s'\"{}]*[|｜][^<>\s'\"{}]*>|\[/?[A-Z_]{3,}\]|</s>|</assistant>|<(?:start|end)_of_\w+>"  # noqa: RUF001
)
# As in Llama 3 and Qwen, a run of newlines is one pre-token.
PRETOKENIZER_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHATML_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOOL_USE_TEMPLATE = (
    "<|start|>tools\n{{ tools | tojson }}<|end|>\n"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOOL_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_tide", "parameters": TOOL_PARAMETERS}}]
DPO_SETTINGS = {"workload": "lm_dpo", "data__text": "prompt,chosen,rejected"}


class DecodedTurn(NamedTuple):
    """A run of tokens that have a loss, and all tokens of its document before it."""

    context_ids: list[int]
    context: str
    target: str


def make_message(role, content, **fields):
    """Returns a message in OpenAI's format."""
    return {"role": role, "content": content, **fields}


make_system = functools.partial(make_message, "system")
make_user = functools.partial(make_message, "user")
make_assistant = functools.partial(make_message, "assistant")


def make_tool_call(name="get_tide", **arguments):
    """Returns an assistant message that calls the tool `name`, and has no content."""
    function = {"name": name, "arguments": arguments}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    return make_assistant("", tool_calls=[call])


def get_template_directory():
    """Returns the directory of published chat templates in TRL, without importing TRL."""
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def save_tokenizer(directory, sources, **settings):
    """Saves a byte-level BPE whose special tokens are those in the templates' `sources`."""
    special_tokens = sorted(
        {token for source in sources for token in SPECIAL_TOKEN_PATTERN.findall(source)}
    )
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZER_PATTERN), "isolated")
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, byte_level])
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300 + len(special_tokens),
        initial_alphabet=byte_level.alphabet(),
        special_tokens=[BOS, EOS, *special_tokens],
        show_progress=False,
    )
    bpe.train_from_iterator(["user\n\nthe assistant\n\n<think>\n\n</think>\n\n answer"], trainer)
    directory.mkdir(exist_ok=True)
    bpe.save(str(directory / "tokenizer.json"))
    settings = {"bos_token": BOS, "eos_token": EOS, **settings}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory


def write_rows(path, rows):
    """Writes dicts as Parquet, Arrow or JSON lines, according to the suffix of `path`."""
    if path.suffix in (".parquet", ".arrow"):
        names = dict.fromkeys(name for row in rows for name in row)
        table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        is_parquet = path.suffix == ".parquet"
        write = pyarrow.parquet.write_table if is_parquet else pyarrow.feather.write_feather
        write(table, path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def create_workload(path, tokenizer="bytes", template="", **changes):
    """Returns a tiny workload that trains on all rows in `path`."""
    settings = {
        "data__tokenizer": str(tokenizer),
        "data__chat_template": str(template),
        "data__seq_len": 4096,
        "data__holdout": 0,
    }
    return resolve_workload(make_tiny_config(path, **settings | changes))


def split_documents(example):
    """Yields the id, the inputs and the targets of each document in a packed row."""
    documents = example.get("documents", np.where(example["tokens"] >= 0, 0, -1))
    for document in dict.fromkeys(documents[documents >= 0].tolist()):
        is_in_document = documents == document
        yield (
            document,
            example["tokens"][is_in_document].tolist(),
            example["targets"][is_in_document].tolist(),
        )


def decode_turns(decode, inputs, targets):
    """Returns each run of targets in one document, with all the tokens before it."""
    turns = []
    for is_target, run in itertools.groupby(enumerate(targets), lambda pair: pair[1] >= 0):
        if is_target:
            indices, ids = zip(*run, strict=True)
            context = inputs[: indices[0] + 1]
            turns.append(DecodedTurn(context, decode(context), decode(list(ids))))
    return turns


def get_decoder(workload):
    """Returns a function that decodes ids with their special tokens."""
    tokenizer = getattr(workload.text_processor.tokenizer, "tokenizer", None)
    if tokenizer is None:
        return lambda ids: bytes(ids).decode()
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)


def read_turns(workload):
    """Returns the context and the target of each trained turn, with the shortest context first."""
    decode = get_decoder(workload)
    turns = [
        (turn.context, turn.target)
        for source in workload.mixture()
        for index in range(len(source))
        for _, inputs, targets in split_documents(source[index])
        for turn in decode_turns(decode, inputs, targets)
    ]
    return sorted(turns, key=lambda turn: (len(turn[0]), turn))


def get_targets(turns):
    """Returns the target of each of `turns`, a result of `read_turns`."""
    return [target for _, target in turns]
