"""Reads a spreadsheet in a child process whose memory is limited.

The reader allocates a sheet's entire bounding box, and copies a shared string into every cell that
refers to it. A small file can therefore need any amount of memory, and the reader aborts its
process when an allocation fails. This module is also that child's script, so it imports nothing
from crossbeam.
"""

import datetime
import io
import json
import resource
import subprocess
import sys

Sheets = dict[str, list[list[str]]]  # The rows of each sheet, by sheet name.
UNREADABLE_STATUS = 3  # The child's exit status for a malformed spreadsheet.
CHILD_OVERHEAD_BYTES = 2**28  # The address space that the child's interpreter needs.


def read_sheets(content: bytes, max_bytes: int) -> Sheets:
    """Returns each sheet's rows, with cells as they would be saved in CSV.

    Raises:
        ValueError: `content` is not a readable spreadsheet.
        MemoryError: Its cells need more than `max_bytes`.
    """
    command = [sys.executable, "-P", __file__, str(max_bytes + CHILD_OVERHEAD_BYTES)]
    child = subprocess.run(command, input=content, capture_output=True)
    stderr = child.stderr.decode(errors="replace").strip()
    if child.returncode == 0:
        sheets: Sheets = json.loads(child.stdout)
        return sheets
    is_out_of_memory = "MemoryError" in stderr or "memory allocation" in stderr
    if is_out_of_memory and child.returncode != UNREADABLE_STATUS:
        raise MemoryError
    raise ValueError(stderr.rpartition("\n")[2] or f"exit status {child.returncode}")


def _format_cell(cell: object) -> str:
    """Returns the text of `cell`. A spreadsheet stores every number as a float, even 1."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)


def _convert_stdin(max_bytes: int) -> None:
    """Writes the sheets of the spreadsheet on stdin to stdout, as JSON."""
    import python_calamine

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    is_stricter = soft_limit == resource.RLIM_INFINITY or max_bytes < soft_limit
    if is_stricter and sys.platform == "linux":  # macOS rejects this limit.
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, hard_limit))
    sheets: Sheets = {}
    try:
        workbook = python_calamine.CalamineWorkbook.from_filelike(
            io.BytesIO(sys.stdin.buffer.read())
        )
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False)
            sheets[name] = [list(map(_format_cell, row)) for row in rows]
    except python_calamine.CalamineError as error:
        print(error, file=sys.stderr)
        sys.exit(UNREADABLE_STATUS)
    sys.stdout.write(json.dumps(sheets))


if __name__ == "__main__":
    _convert_stdin(int(sys.argv[1]))
