"""The stored format of a code fingerprint, and the migration from that of run format 2."""

import ast
import os
import re
from collections.abc import Mapping

from crossbeam.storage.content_hash import hash_bytes

type Fingerprint = dict[str, str]

FORMAT_ENTRY = {"fingerprint format": "3"}
MAX_VALUE_LENGTH = 100
INSTANCE_MARKER = "@"  # Precedes the class name in the text of an instance.


def abbreviate_value(text: str) -> str:
    """Returns `text`, or its hash if it is long or contains a string, which may be a secret.

    The result contains `INSTANCE_MARKER` if `text` does.
    """
    if len(text) <= MAX_VALUE_LENGTH and not re.search("['\"]", text):
        return text
    marker = INSTANCE_MARKER if INSTANCE_MARKER in text else ""
    return marker + hash_bytes(text.encode(errors="backslashreplace"))


def migrate_fingerprint(stored: Mapping[str, str], current: Mapping[str, str]) -> Fingerprint:
    """Returns the entries of `stored` that can be compared with those of `current`.

    Format 2 has one entry for each function or class, with its values on further lines. Of those,
    the sources, the member names and the literal values carry over.
    """
    if FORMAT_ENTRY.items() <= stored.items():
        return dict(stored)
    entries: Fingerprint = {}
    values: dict[str, str] = {}
    for name, text in stored.items():
        # In format 2, the names of functions with equal names depended on the traversal order.
        if name.endswith("'") or f"{name}'" in stored or "<lambda>" in name:
            continue
        source, separator, variables = text.rpartition("\n# Defaults: ")
        if text.startswith("class "):
            entries[name] = re.sub(r" = .*", "", text)
            members = re.findall(r"^    (\w+) = (.*)", text, re.MULTILINE)
            values |= {f"{member} in {name}": value for member, value in members}
        elif separator:
            if source.startswith(("def ", "@")):
                entries[name] = source
            pairs = re.findall(r"^# (\S+) = (.*)", f"# defaults = {variables}", re.MULTILINE)
            for variable, value in pairs:
                values[variable if "." in variable else f"{variable} in {name}"] = value
        else:
            values[name] = text
    for name, text in values.items():
        # Format 2 wrote a named tuple, a dataclass or a subclass of dict as a plain tuple.
        is_instance = INSTANCE_MARKER in current.get(name, "") and INSTANCE_MARKER not in text
        if _is_literal(text) and not is_instance:
            entries[name] = abbreviate_value(text)
    return entries


def _is_literal(text: str) -> bool:
    """Returns whether `text` is a literal, or a `functools.partial` with literal arguments."""
    if "..." in text or os.sep in text or re.search(r"\bb['\"]", text):
        return False
    text = re.sub(r"^\([A-Za-z_]\w*, (?=\(.*\), \()", "(", text)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return False
    return True
