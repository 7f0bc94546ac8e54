"""Data and runs for the tests of the chat, DPO and GRPO workloads."""

import itertools
import json
import shutil

import crossbeam
from crossbeam.storage.run_directory import RunDirectory
from support.tiny_configs import make_tiny_config, resolve_workload

PROMPT_RESPONSE_PAIRS = [("ping", "pong"), ("tick", "tock"), ("é", "è!"), ("yin", "yang")]


def write_jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def make_messages(*texts):
    """Returns a message for each text, alternating between the user and the assistant."""
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def write_conversations(path, conversations):
    """Writes a JSONL file with a row for each list of messages."""
    return write_jsonl(path, [{"messages": messages} for messages in conversations])


def write_pair_conversations(path):
    """Writes each of `PROMPT_RESPONSE_PAIRS` as a conversation."""
    return write_conversations(path, [make_messages(*pair) for pair in PROMPT_RESPONSE_PAIRS])


def make_chat_config(path, **changes):
    return make_tiny_config(path, **{"data__seq_len": 64, "data__holdout": 0} | changes)


def read_training_examples(path, **changes):
    """Returns the training examples of `make_chat_config`, with lists in place of arrays."""
    (source,) = resolve_workload(make_chat_config(path, **changes)).mixture()
    return [
        {name: array.tolist() for name, array in source[index].items()}
        for index in range(len(source))
    ]


def decode_bytes(token_ids):
    """Returns the text of a byte tokenizer's `token_ids`, without padding."""
    return bytes(token_id for token_id in token_ids if token_id >= 0).decode()


def resume_from_step(config, workdir, copy_workdir, step):
    """Resumes a copy of a run as if it had been killed after saving `step`. Returns its workdir."""
    run_directory = RunDirectory(shutil.copytree(workdir, copy_workdir))
    for saved_step in run_directory.list_steps():
        if saved_step > step:
            run_directory.get_checkpoint_path(saved_step).rmtree()
    run_directory.write_last_saved_step(step)
    return crossbeam.train(config, copy_workdir).workdir
