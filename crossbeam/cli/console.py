"""Prints a command's result, and shows progress on a terminal."""

import contextlib
import json
import math
import sys
from collections.abc import Mapping
from typing import cast


def print_result(result: Mapping[str, object], as_json: bool) -> None:
    """Prints `result` as one JSON object, or else as aligned lines of names and values."""
    print(_format_json(result) if as_json else _format_fields(result))


def _format_json(result: Mapping[str, object]) -> str:
    """Returns `result` as JSON, with null for top-level NaNs and infinities, which JSON lacks."""
    return json.dumps(
        {name: None if _is_nonfinite(value) else value for name, value in result.items()}
    )


def _is_nonfinite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _format_fields(result: Mapping[str, object]) -> str:
    """Returns one line for each field, or for each element if the field is a list."""
    name_width = max(map(len, result))
    continuation = "\n" + " " * (name_width + 2)
    lines = []
    for name, value in result.items():
        if name.endswith("_bytes") and value:
            value = _format_byte_count(cast(float, value))
        elements = value if isinstance(value, list) and value else [value]
        text = continuation.join(map(format_value, elements))
        lines.append(f"{name.removesuffix('_bytes'):{name_width}}  {text}")
    return "\n".join(lines)


def _format_byte_count(byte_count: float) -> str:
    if byte_count > 2**27:
        return f"{byte_count / 2**30:.2f} GiB"
    return f"{byte_count / 2**20:.1f} MiB"


def format_value(value: object) -> str:
    """Returns `value` on one line. None and empty collections become `none`."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return "; ".join(map(format_value, value)) or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else str(value)


def show_spinner(message: str) -> contextlib.AbstractContextManager[object]:
    """Returns a context that shows a spinner, if both stdout and stderr are terminals."""
    from rich.console import Console

    if sys.stderr.isatty() and sys.stdout.isatty():
        return Console(stderr=True).status(message)
    return contextlib.nullcontext()
