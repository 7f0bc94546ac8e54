"""The `crossbeam prepare` command.

A store is a directory of tokenized text. A part of it holds the tokens of some of the files.
"""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import print_result
from crossbeam.config import Config
from crossbeam.errors import InputError

if TYPE_CHECKING:
    from crossbeam.data.text.prepared_store import PreparedStore


def prepare_corpus(args: Arguments) -> None:
    """Tokenizes this worker's share of the recipe's text, and prints the stores' totals."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    from crossbeam.runtime import watchdog

    flags = args.flags
    config = args.load_config()
    with watchdog.run_watchdog(config.hang_timeout):
        if flags.worker >= flags.workers:
            raise InputError(
                f"--worker={flags.worker} is out of range for --workers={flags.workers}; use 0 to "
                f"{flags.workers - 1}"
            )
        stores = _list_stores(config)
        _tokenize_parts(stores, flags.worker, flags.workers, flags.workdir)
        print_result(_finalize_stores(stores), as_json=flags.json)


def _list_stores(config: Config) -> "Sequence[PreparedStore]":
    """Returns the token stores of the recipe's text. Raises InputError if none can be written."""
    from crossbeam import workloads
    from crossbeam.storage import paths

    workload = workloads.resolve_workload(config)
    if not hasattr(type(workload), "corpus"):
        raise InputError(
            "prepare tokenizes plain-text corpora, and this recipe reads none; run train directly"
        )
    stores = workload.corpus.list_prepared_stores()  # type: ignore[attr-defined]
    if not stores:
        raise InputError(
            f"data.train={config.data.train} is already token shards; run train directly"
        )
    if any(store.directory.startswith(paths.HUB_DATASET_PREFIX) for store in stores):
        raise InputError(
            "a token store cannot be written beside hf:// data; set --config.data.store to a "
            "writable directory"
        )
    return stores


def _tokenize_parts(
    stores: "Sequence[PreparedStore]", worker_index: int, worker_count: int, workdir: str | None
) -> None:
    """Tokenizes every `worker_count`-th part of `stores`, except for those that already exist."""
    from crossbeam.cluster import status_files
    from crossbeam.storage import paths
    from crossbeam.storage.run_directory import RunDirectory

    parts = [(store, part) for store in stores for part in store.parts]
    for index in range(worker_index, len(parts), worker_count):
        store, part = parts[index]
        with paths.translate_storage_errors(store.directory):
            if store.tokenize_part(part):
                print(f"Tokenized part {index + 1} of {len(parts)}.", file=sys.stderr)
        if workdir:  # A supervisor restarts this job only while it makes progress.
            status_files.write_prepare_progress(RunDirectory(workdir), index)


def _finalize_stores(stores: "Sequence[PreparedStore]") -> dict[str, object]:
    """Writes the manifest of each store that has all its parts, and returns the totals."""
    manifests = list(filter(None, (store.finalize_manifest() for store in stores)))
    return {
        "complete": len(manifests) == len(stores),
        "stores": sorted({store.directory for store in stores}),
        "files": sum(len(store.files) for store in stores),
        "documents": sum(manifest["documents"] for manifest in manifests),
        "tokens": sum(sum(manifest["counts"]) for manifest in manifests),
    }


COMMAND = Command(
    name="prepare",
    summary="Tokenize a corpus once, into a token store beside it that all later jobs read.",
    execute=prepare_corpus,
    required_flags=("config",),
    optional_flags=("workers", "worker", "workdir", "json"),
)
