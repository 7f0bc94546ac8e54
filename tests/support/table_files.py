"""Writes tables of labelled rows and compressed files, and reads the labels back."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet

from support.tiny_configs import resolve_workload

MIB = 2**20


def write_records(path, records):
    """Writes a list of dicts as Parquet, CSV or JSON Lines, according to the suffix of `path`."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


def create_labelled_records(labels):
    """Returns records with distinct texts, whose labels are five repetitions of `labels`."""
    return [{"text": f"text {index}", "label": label} for index, label in enumerate(labels * 5)]


def load_training_labels(config):
    """Returns a classifier's class names, and the class name of each training example."""
    workload = resolve_workload(config)
    (source,) = workload.mixture()
    class_names = workload.task.class_names
    return class_names, [class_names[source[index]["label"]] for index in range(len(source))]


def write_repetitive_gzip(path, prefix, unit, total_bytes=2**30):
    """Writes `prefix`, then `total_bytes` of repetitions of `unit`, compressing only 4 MiB."""
    member = gzip.compress(unit * (4 * MIB // len(unit)))
    path.write_bytes(gzip.compress(prefix) + member * (total_bytes // (4 * MIB)))
