"""Two local tasks for lm-evaluation-harness: CODAH's multiple choice, and continuing WikiText."""

import csv
import json
from pathlib import Path


def write_tasks(data_directory: Path, output_directory: Path, example_count: int) -> list[str]:
    """Writes both tasks with `example_count` examples each, and returns their YAML files."""
    return [
        _write_codah_task(data_directory, output_directory, example_count),
        _write_continuation_task(data_directory, output_directory, example_count),
    ]


def _write_codah_task(data_directory: Path, output_directory: Path, example_count: int) -> str:
    with (data_directory / "codah/dev.tsv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:example_count]
    examples = [{"prompt": row[1], "endings": row[2:6], "label": int(row[6])} for row in rows]
    fields = {
        "output_type": "multiple_choice",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    return _write_task(output_directory, "codah", examples, fields)


def _write_continuation_task(
    data_directory: Path, output_directory: Path, example_count: int
) -> str:
    lines = (data_directory / "wikitext-2-raw/wiki.valid.raw").read_text("utf-8").splitlines()
    paragraphs = [line.split() for line in lines if len(line.split()) > 60][:example_count]
    examples = []
    for index, words in enumerate(paragraphs):
        prompt_length = 20 + index % 30
        prompt = " ".join(words[:prompt_length])
        examples.append({"prompt": prompt, "rest": " ".join(words[prompt_length:][:16])})
    fields = {
        "output_type": "generate_until",
        "doc_to_target": "rest",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    }
    return _write_task(output_directory, "continuing", examples, fields)


def _write_task(directory: Path, name: str, examples: list[dict], fields: dict) -> str:
    data_path = directory / f"{name}.jsonl"
    data_path.write_text("\n".join(map(json.dumps, examples)))
    task = {
        "task": name,
        "dataset_path": "json",
        "test_split": "test",
        "doc_to_text": "prompt",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}},
    }
    task_path = directory / f"{name}.yaml"
    task_path.write_text(json.dumps(task | fields))  # JSON is valid YAML.
    return str(task_path)
