"""Data that consists of unique tags, from which a test can tell what each side of a split holds.

A `kind` of data is "text", "store" (text with `data.store`), "shards", "table" or "chats".

`assets` are the small files that are stored with a run. They include its training records: the
hashes of the data that it was trained on.
"""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crossbeam import workloads
from crossbeam.experiment import assembly
from crossbeam.storage.assets import Assets
from support.tiny_configs import make_classifier_config, make_tiny_config

TAG_PATTERN = re.compile(r"<\d+\.\d+>")
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}\0{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class TaggedSplit(NamedTuple):
    """The tags on each side of a run's split, and the run's assets."""

    trained: set[str]
    scored: set[str]
    assets: Assets


def make_document(number, tag_count=4):
    """Returns the text `<number.0><number.1>...`."""
    return "".join(f"<{number}.{index}>" for index in range(tag_count))


def write_documents(path, numbers, kind="text", rng=None):
    """Writes a document, row or chat for each number. `rng` shuffles each message's keys."""
    path = Path(path).with_suffix(".bin" if kind == "shards" else ".jsonl")
    path.parent.mkdir(exist_ok=True)
    texts = [make_document(number) for number in numbers]
    if kind == "shards":
        np.array(list("\0".join([*texts, ""]).encode()), "<u2").tofile(path)
        return path
    if kind == "chats":
        rows = [{"messages": _make_messages(text, rng or random.Random(0))} for text in texts]
    else:
        rows = [{"text": text, "label": "ab"[index % 2]} for index, text in enumerate(texts)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _make_messages(text, rng):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]
    return [dict(rng.sample(list(message.items()), 2)) for message in messages]


def create_config(kind, directory, train, **changes):
    """Returns a tiny config for data of `kind`, with any files that it needs in `directory`."""
    if kind == "table":
        return make_classifier_config(train, data__seq_len=48, **changes)
    if kind == "chats":
        template = Path(directory, "template.jinja")
        template.write_text(CHAT_TEMPLATE)
        return make_tiny_config(
            train, data__seq_len=64, data__chat_template=str(template), **changes
        )
    if kind == "store":
        changes["data__store"] = str(Path(directory, "store"))
    return make_tiny_config(train, **changes)


def decode_source(source):
    """Returns the ASCII text of all examples of a source of byte tokens."""
    examples = [source[index] for index in range(len(source))]
    if isinstance(examples[0], dict):
        rows = [example["tokens"] for example in examples]
    else:  # Windows overlap by one token.
        rows = [examples[0][:1], *(example[1:] for example in examples)]
    tokens = np.concatenate(rows)
    return bytes(tokens[(tokens >= 0) & (tokens < 128)].tolist()).decode()


def find_tags(text):
    """Returns the set of tags in `text`."""
    return set(TAG_PATTERN.findall(text))


def _find_source_tags(sources):
    parts = [part for source in sources if source for part in getattr(source, "parts", [source])]
    return {tag for part in parts for tag in find_tags(decode_source(part))}


def load_workload(config, assets=None):
    """Returns the workload of `config`, after loading its training data to fill its assets."""
    if assets:
        workload = workloads.create_workload(config, assets)
    else:
        workload = workloads.resolve_workload(config)
    workload.mixture()
    return workload


def load_split(config, assets=None):
    """Returns the tags that a run of `config` and `assets` trains on, and those it evaluates."""
    if assets:
        workload = workloads.create_workload(config, assets)
    else:
        workload = workloads.resolve_workload(config)
    trained = _find_source_tags(workload.mixture())
    scored = _find_source_tags([assembly.load_eval_source(workload)])
    return TaggedSplit(trained, scored, workload.assets)


def describe_examples(workload):
    """Returns the decoded training examples and the decoded evaluation examples, as two lists."""
    return [
        [workload.readable(source[index]) for source in sources for index in range(len(source))]
        for sources in (workload.mixture(), [workload.eval_data() or []])
    ]
