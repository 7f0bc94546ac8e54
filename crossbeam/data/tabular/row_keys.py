"""Content hashes of table rows, which identify duplicates regardless of their serialization."""

import json
from collections.abc import Mapping, Sequence

from crossbeam.data.chat.conversations import Conversation
from crossbeam.storage.content_hash import hash_bytes

KEY_LENGTH = 16


def compute_key(cells: Sequence[object]) -> str:
    """Returns a key that ignores the order of object keys, null fields and outer whitespace.

    >>> compute_key([{"a": 1, "b": 2}]) == compute_key([{"b": 2, "c": None, "a": 1}])
    True
    """
    return _hash_texts([_format_cell(cell) for cell in cells])


def compute_version_1_key(cells: Sequence[object]) -> str:
    """Returns the key that version 1 of held_out.json has for the row, to migrate that file."""
    texts = []
    for cell in cells:
        if hasattr(cell, "messages") and hasattr(cell, "tools"):
            texts.append(f"Conversation(messages={cell.messages!r}, tools={cell.tools!r})")
        else:
            texts.append(str(cell))
    return _hash_texts(texts)


def _hash_texts(texts: Sequence[str]) -> str:
    return hash_bytes("\0".join([text.strip() for text in texts]).encode())[:KEY_LENGTH]


def _format_cell(cell: object) -> str:
    """Returns a scalar as text, and a conversation or a container as canonical JSON."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Conversation):
        cell = cell.get_canonical_content()
    if isinstance(cell, Mapping | list | tuple):
        return json.dumps(_canonicalize_value(cell), sort_keys=True, default=str)
    return str(cell)


def _canonicalize_value(value: object) -> object:
    """Recursively strips strings, drops null fields and converts integral floats to int."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Mapping):
        return {
            str(key): _canonicalize_value(item) for key, item in value.items() if item is not None
        }
    if isinstance(value, list | tuple):
        return [_canonicalize_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():  # Parquet promotes mixed numbers to float.
        return int(value)
    return value
