"""Notes on responses for which the model's context was too short."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

NOTE = "note"  # The name of the attribute, of the key in `attrs` and of the DataFrame column.


class NotedText(str):
    """A response with a `note` that says which tokens the model could not attend to."""

    note: str

    @property
    def attrs(self) -> dict[str, str]:
        """The note, under the same key as in the `attrs` of a DataFrame of responses."""
        return {NOTE: self.note}


def add_note(text: str, note: str) -> str:
    """Returns `text` with the attribute `note`, or unchanged if `note` is empty."""
    if not note:
        return text
    noted_text = NotedText(text)
    noted_text.note = note
    return noted_text


def get_note(response: object) -> str:
    """Returns the note of `response`, or an empty string if it has none."""
    return response.note if isinstance(response, NotedText) else ""


def describe_overflow(prompt_length: int, new_token_count: int, context_length: int) -> str:
    """Returns a note on the tokens that `Generator` discarded, or an empty string if all fit."""
    notes = []
    if new_token_count and prompt_length > context_length:
        notes.append(
            f"The prompt of {prompt_length} tokens was cut to its last {context_length}, "
            "the model's context."
        )
    # The last new token is never an input, so it needs no position in the context.
    fitting_count = context_length + 1 - min(prompt_length, context_length)
    if new_token_count > fitting_count:
        notes.append(
            f"Generation passed the context of {context_length} tokens after {fitting_count} new "
            "token(s); the earlier half of the context was discarded each time that it filled."
        )
    return " ".join(notes)


def summarize_notes(responses: Sequence[str]) -> str:
    """Returns one line for all of the responses' notes, or an empty string if they have none."""
    notes = [note for note in map(get_note, responses) if note]
    if not notes:
        return ""
    if len(responses) == 1:
        return notes[0]
    return f"{len(notes)} of {len(responses)} responses have a note. The first: {notes[0]}"


def create_table(responses: Sequence[str], **columns: Sequence[object]) -> "pd.DataFrame":
    """Returns a DataFrame of `columns`, `response`, and `note` if any response has one."""
    import pandas as pd  # Slow to import.

    table = pd.DataFrame(columns | {"response": list(map(str, responses))})
    if summary := summarize_notes(responses):
        table[NOTE] = list(map(get_note, responses))
        table.attrs[NOTE] = summary
    return table
