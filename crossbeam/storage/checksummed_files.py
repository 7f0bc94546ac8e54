"""Small files that hold their own checksum, in three encodings.

- An entry (`write_entry`) is a line with the checksum, followed by JSON. Caches use it, as do other
  files that only crossbeam reads.
- A JSON document (`encode_json`) has the checksum as its first key, so other tools can parse it.
- A text document (`encode_text`) has the checksum in a comment on its first line.

Run formats 1 and 2 wrote documents with no checksum, so those are accepted as they are. A
document's checksum has two markers, its label and the prefix of its value, so that no single
corrupt byte can make a document look like an unchecksummed one.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crossbeam.errors import Error
from crossbeam.storage import paths
from crossbeam.storage.content_hash import hash_bytes

CHECKSUM_LABEL = "checksum"
CHECKSUM_PREFIX = "xxh3-128:"
CHECKSUM_PLACEHOLDER = CHECKSUM_PREFIX + "0" * 32  # Replaces the checksum in the hashed bytes.

# Decoded JSON. The values are `Any` because each reader knows the schema of its own file.
type JsonValue = Any
type JsonObject = dict[str, JsonValue]


class CorruptFileError(Error):
    """A file of a run is missing, or differs from what was written."""


def write_entry(path: paths.PathLike, value: object) -> None:
    """Atomically writes `value` as JSON, after a line that holds the checksum of that JSON."""
    content = json.dumps(value).encode()
    paths.write_atomically(path, hash_bytes(content).encode() + b"\n" + content)


def decode_entry(encoded: bytes) -> JsonValue:
    """Returns the value in the bytes that `write_entry` wrote, or None if they are corrupt."""
    checksum, _, content = encoded.partition(b"\n")
    if checksum != hash_bytes(content).encode():
        return None
    return json.loads(content)


def read_entry(path: Path) -> JsonValue:
    """Returns the value that `write_entry` wrote, or None if the file is missing or corrupt."""
    try:
        return decode_entry(path.read_bytes())
    except FileNotFoundError:
        return None


def encode_json(value: Mapping[str, object]) -> bytes:
    """Returns `value` as indented JSON, whose first key is the checksum of the whole file."""
    template = json.dumps({CHECKSUM_LABEL: CHECKSUM_PLACEHOLDER, **value}, indent=1) + "\n"
    return _insert_checksum(template.encode())


def decode_json(content: bytes) -> JsonObject | None:
    """Returns the object that `encode_json` encoded, or None if `content` is corrupt."""
    try:
        value = json.loads(content)
    except ValueError:
        return None
    if not isinstance(value, dict):
        return None
    first_value = next(iter(value.values()), None)
    if CHECKSUM_LABEL not in value and not str(first_value).startswith(CHECKSUM_PREFIX):
        return value
    if not _has_valid_checksum(content):
        return None
    del value[CHECKSUM_LABEL]
    return value


def encode_text(text: str) -> bytes:
    """Returns `text` after a comment line that holds the checksum of the whole file."""
    return _insert_checksum(f"# {CHECKSUM_LABEL} {CHECKSUM_PLACEHOLDER}\n{text}".encode())


def is_intact_text(content: bytes) -> bool:
    """Returns False if `content` is empty, or is a corrupt result of `encode_text`."""
    label = f"# {CHECKSUM_LABEL} ".encode()
    if content.startswith(label) or content.startswith(CHECKSUM_PREFIX.encode(), len(label)):
        return _has_valid_checksum(content)
    return bool(content)


def _insert_checksum(template: bytes) -> bytes:
    checksum = CHECKSUM_PREFIX + hash_bytes(template)
    return template.replace(CHECKSUM_PLACEHOLDER.encode(), checksum.encode(), 1)


def _has_valid_checksum(content: bytes) -> bool:
    start = content.find(CHECKSUM_PREFIX.encode())
    if start < 0:
        return False
    end = start + len(CHECKSUM_PLACEHOLDER)
    template = content[:start] + CHECKSUM_PLACEHOLDER.encode() + content[end:]
    return _insert_checksum(template) == content
