import json

import pytest

import crossbeam
from crossbeam.synthesis.string_language import StringLanguage
from crossbeam.synthesis.task_reader import read_problems


def format_task_file(*examples):
    train_examples = [{"inputs": inputs, "output": output} for inputs, output in examples]
    return json.dumps([{"trainExamples": train_examples}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not a JSON list of tasks"),
        ('{"trainExamples": []}', "is not a JSON list of tasks"),
        (format_task_file(), "has no example"),
        (format_task_file((["a"], "b"), (["a", "c"], "b")), "the same 1 to 20 inputs"),
        (
            format_task_file((["a"], "b"), (["a"], "c")),
            "contradicts itself: 'a' gives both 'b' and 'c'",
        ),
    ],
)
def test_invalid_task_file_is_rejected_with_the_cause(tmp_path, content, message):
    path = tmp_path / "tasks.json"
    path.write_text(content)
    with pytest.raises(crossbeam.InputError, match=message):
        read_problems(str(path), StringLanguage())
