import pytest
from support.chat import CHATML_TEMPLATE, create_workload, read_turns, save_tokenizer, write_rows


@pytest.fixture
def encode_rows(tmp_path):
    """A function that builds a chat workload on some rows, and returns its `read_turns`."""

    def encode_rows(rows, template=CHATML_TEMPLATE, suffix="jsonl", **changes):
        template_file = tmp_path / "template.jinja"
        template_file.write_text(template)
        tokenizer = save_tokenizer(tmp_path / "tokenizer", [template])
        rows_file = write_rows(tmp_path / f"rows.{suffix}", rows)
        return read_turns(create_workload(rows_file, tokenizer, template_file, **changes))

    return encode_rows
