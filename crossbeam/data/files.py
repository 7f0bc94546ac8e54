"""Expands the paths, directories and globs of a data setting into a sorted list of files.

Every file that a setting names is read exactly once, is recognized as not being data (such as a
README), or raises an error.
"""

import collections
import contextlib
import functools
import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from crossbeam.data import file_hashes, formats
from crossbeam.errors import InputError
from crossbeam.storage import paths

log = logging.getLogger(__name__)

# A directory that contains all files of one of these tuples belongs to a run or a cache.
CROSSBEAM_DIRECTORY_MARKERS = [
    ("run.json", "saved.json"),
    ("logs/rank_0.log",),
    ("logs/launch.json",),
    ("CACHEDIR.TAG",),
]


class _NamedPath(NamedTuple):
    """An entry of a setting, written as `PATH` or `NAME=PATH`."""

    name: str  # Empty if the entry has none.
    path: str


def parse_paths(setting: str) -> list[str]:
    """Returns the comma-separated paths of `setting`, without their `NAME=` prefixes.

    If the entire setting is the name of an existing path, it is not split.
    """
    return [entry.path for entry in _parse_named_paths(setting)]


def _parse_named_paths(setting: str) -> list[_NamedPath]:
    """Parses comma-separated `PATH` or `NAME=PATH` entries. An existing path is never split."""
    if os.path.exists(setting):
        return [_NamedPath("", setting)]
    named_paths = []
    for entry in filter(None, map(str.strip, setting.split(","))):
        match = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        # A path may contain "=" itself, as in Hive-style partitions.
        if match and not os.path.exists(entry) and not glob.glob(entry):
            named_paths.append(_NamedPath(match[1], match[2]))
        else:
            named_paths.append(_NamedPath("", entry))
    return named_paths


def map_paths(setting: str, convert_path: Callable[[str], str]) -> str:
    """Returns `setting` with `convert_path` applied to each of its paths.

    Returns `setting` unchanged if the result would be parsed differently, as when a converted path
    contains a comma.
    """
    original = _parse_named_paths(setting)
    converted = [_NamedPath(name, convert_path(path)) for name, path in original]
    new_setting = ",".join(f"{name}={path}" if name else path for name, path in converted)
    if converted != original and _parse_named_paths(new_setting) == converted:
        return new_setting
    return setting


def parse_eval_sets(setting: str) -> dict[str, str]:
    """Returns the paths of each named set in the value of `data.eval`, by name.

    An unnamed path belongs to the preceding set.

    >>> parse_eval_sets("news=a.txt,b.txt,code=c/")
    {'news': 'a.txt,b.txt', 'code': 'c/'}
    >>> parse_eval_sets("a.txt,b.txt")
    {}

    Raises:
        InputError: A name is repeated, or an unnamed path precedes the first name.
    """
    entries = _parse_named_paths(setting)
    if not any(entry.name for entry in entries):
        return {}
    eval_sets: dict[str, str] = {}
    current_name = ""
    for name, path in entries:
        if name in eval_sets or not (name or current_name):
            raise InputError(
                f"data.eval={setting} must give each set one name, as in a=PATH,b=PATH"
            )
        if name:
            current_name = name
            eval_sets[name] = path
        else:
            eval_sets[current_name] += f",{path}"
    return eval_sets


def get_source_names(setting: str, source_count: int) -> list[str]:
    """Returns a name for each source of a mixture, for use in metric names.

    A source has its `NAME=` prefix, or else the last literal component of its path. If that does
    not give `source_count` distinct names, the sources are numbered.

    >>> get_source_names("web/*.txt,code=a/b", 2)
    ['web', 'code']
    """
    names = [
        name or _get_last_literal_component(path) for name, path in _parse_named_paths(setting)
    ]
    if len(set(names)) == len(names) == source_count:
        return names
    return [str(index) for index in range(source_count)]


def _get_last_literal_component(pattern: str) -> str:
    components = [part for part in pattern.split("/") if part and not glob.has_magic(part)]
    return components[-1] if components else ""


def group_paths_by_source(train: str, weights: Sequence[float]) -> list[list[str]]:
    """Returns the paths of each training source.

    Args:
        train: The value of `data.train`.
        weights: The value of `data.weights`. With weights, each path is a source of a mixture.
            Without, all paths form one source.

    Raises:
        InputError: `train` is empty.
    """
    train_paths = parse_paths(train)
    if not train_paths:
        raise InputError("there is no data to train on; set --config.data.train=FILE_OR_DIRECTORY")
    if weights:
        return [[path] for path in train_paths]
    return [train_paths]


def find_matches(pattern: str) -> list[str]:
    """Returns the file or directory named `pattern`, or else the data that it matches as a glob.

    Raises:
        InputError: Nothing matches.
    """
    path = paths.resolve_data_path(pattern)
    with paths.translate_storage_errors(path):
        if paths.exists(path):
            return [path]
        # Megatron names a pair of token files by their common prefix.
        if paths.exists(f"{path}.idx") and paths.exists(f"{path}.bin"):
            return [f"{path}.bin"]
        matches = _expand_glob(path) if glob.has_magic(pattern) else []
    if not matches:
        raise InputError(f"{pattern}: no such file or directory")
    data_matches = [
        match for match in matches if not formats.is_non_data_file(os.path.basename(match))
    ]
    # If a pattern matches only files such as READMEs, then those are the intended data.
    return data_matches or matches


def _expand_glob(pattern: str) -> list[str]:
    """Returns the matches of `pattern`, excluding hidden files and the files of runs and caches."""
    if paths.is_remote(pattern):
        scheme = pattern.partition("://")[0]
        names = paths.get_filesystem(pattern).glob(pattern)
        return _exclude_crossbeam_files(
            [f"{scheme}://{name}" for name in names if "/." not in name]
        )
    root = pattern
    while glob.has_magic(root):
        root = os.path.dirname(root)

    @functools.cache
    def is_excluded(directory: str) -> bool:
        if is_crossbeam_directory(directory):
            return True
        return directory != root and is_excluded(os.path.dirname(directory))

    matches = []
    for match in map(os.path.normpath, glob.glob(pattern, recursive=True)):
        directory = match if is_directory(match) else os.path.dirname(match)
        if not is_excluded(directory):
            matches.append(match)
    return matches


def is_crossbeam_directory(directory: str) -> bool:
    """Returns whether the local `directory` belongs to a run or a cache, and so holds no data."""
    return any(
        all(os.path.exists(f"{directory}/{marker}") for marker in markers)
        for markers in CROSSBEAM_DIRECTORY_MARKERS
    )


def _exclude_crossbeam_files(urls: Sequence[str]) -> list[str]:
    """Removes the files of runs and caches from a bucket's listing, without further requests."""
    url_set = set(urls)
    excluded_prefixes = []
    for markers in CROSSBEAM_DIRECTORY_MARKERS:
        for url in urls:
            if not url.endswith(f"/{markers[0]}"):
                continue
            prefix = url.removesuffix(markers[0])
            if all(prefix + marker in url_set for marker in markers):
                excluded_prefixes.append(prefix)
    prefixes = tuple(excluded_prefixes)
    return [url for url in urls if not url.startswith(prefixes)]


def is_directory(path: str) -> bool:
    """Returns whether the local path or URL `path` is a directory."""
    if paths.is_remote(path):
        return bool(paths.get_filesystem(path).isdir(path))
    return os.path.isdir(path)


def list_data_files(directory: str) -> list[str]:
    """Returns the sorted data files in `directory` and its subdirectories.

    Raises:
        InputError: An entry is a broken symbolic link or a special file.
    """
    with paths.translate_storage_errors(directory):
        if paths.is_remote(directory):
            files = _list_remote_data_files(directory)
        else:
            files = list(_walk_local_directory(directory, (os.path.realpath(directory),)))
    # Hugging Face's `datasets` saves a state.json beside its Arrow files.
    state_files = {
        f"{os.path.dirname(file)}/state.json" for file in files if file.endswith(".arrow")
    }
    return sorted(set(files) - state_files)


def _list_remote_data_files(directory: str) -> list[str]:
    urls = [f"{directory}/{name}" for name in paths.list_file_sizes(directory)]
    data_files = []
    for url in _exclude_crossbeam_files(urls):
        components = url.removeprefix(f"{directory}/").split("/")
        if not any(map(formats.is_non_data_file, components)):
            data_files.append(url)
    return data_files


def _walk_local_directory(directory: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Yields data files recursively. The real paths in `ancestors` detect symbolic link cycles."""
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not formats.is_non_data_file(entry.name)]
    for entry in entries:
        if entry.is_file():
            yield entry.path
        elif entry.is_dir():
            real_path = os.path.realpath(entry.path)
            if real_path not in ancestors and not is_crossbeam_directory(entry.path):
                yield from _walk_local_directory(entry.path, (*ancestors, real_path))
        elif entry.is_symlink():
            raise InputError(f"{entry.path} is a broken link; repair or remove it")
        else:
            raise InputError(f"{entry.path} is not a regular file; remove it")


def expand_paths(
    patterns: Sequence[str], accepted_formats: Collection[str], description: str
) -> list[str]:
    """Returns the sorted, deduplicated files that `patterns` name.

    Args:
        patterns: Files, directories and globs.
        accepted_formats: The formats that a file in a directory may have. A file that a pattern
            matches directly may have any format.
        description: The expected kind of data, for error messages, such as "a table".

    Raises:
        InputError: A pattern names no file, or a directory contains a file of another format.
    """
    all_files: set[str] = set()
    for pattern in patterns:
        files = []
        for match in find_matches(pattern):
            if is_directory(match):
                files += validate_formats(list_data_files(match), accepted_formats, description)
            else:
                files.append(match)
        if not files:
            raise InputError(f"{pattern} holds no {description}")
        all_files.update(files)
    return deduplicate_files(sorted(all_files))


def find_first_file(setting: str) -> str | None:
    """Returns the first file that `setting` names, or None.

    Errors are suppressed here, because the reader of the full data set reports them.
    """
    with contextlib.suppress(InputError, IndexError):
        match = min(find_matches(parse_paths(setting)[0]))
        return list_data_files(match)[0] if is_directory(match) else match
    return None


def validate_formats(
    files: list[str], accepted_formats: Collection[str], description: str
) -> list[str]:
    """Returns `files`, or raises InputError if the format of one is not in `accepted_formats`."""
    for file in files:
        if formats.get_format(file) not in accepted_formats:
            raise InputError(
                f"{file} can't be read as {description}; "
                "move it, or select the other files with a glob"
            )
    return files


def deduplicate_files(files: Sequence[str]) -> list[str]:
    """Returns `files` without symbolic links to, or compressed copies of, another of them."""
    unique_files = _remove_compressed_copies(_remove_duplicate_links(files))
    duplicates = [file for file in files if file not in unique_files]
    if duplicates:
        suffix = f" (as with {len(duplicates) - 1:,} more)" if len(duplicates) > 1 else ""
        log.info(
            "%s links to or duplicates another file, so is read once%s.", duplicates[0], suffix
        )
    return [file for file in files if file in unique_files]


def _remove_duplicate_links(files: Sequence[str]) -> list[str]:
    """Returns one of `files` for each real path, preferring one that is not a symbolic link."""
    resolve_directory = functools.cache(os.path.realpath)
    links = {file for file in files if os.path.islink(file)}
    file_by_real_path: dict[str, str] = {}
    for file in sorted(files, key=lambda path: path in links):
        if file in links:
            real_path = os.path.realpath(file)
        else:
            directory, _, name = file.rpartition("/")
            real_path = f"{resolve_directory(directory)}/{name}"
        file_by_real_path.setdefault(real_path, file)
    return list(file_by_real_path.values())


def _remove_compressed_copies(files: Sequence[str]) -> set[str]:
    """Keeps the first of any files whose names and contents differ only in compression."""
    files_by_stem = collections.defaultdict(list)
    for file in files:
        files_by_stem[formats.strip_compression_suffix(file)].append(file)
    unique_files: set[str] = set()
    for candidates in files_by_stem.values():
        if len(candidates) == 1:
            unique_files.update(candidates)
            continue
        first_file_by_hash: dict[str, str] = {}
        for file, content_hash in file_hashes.hash_files(candidates, decompressed=True).items():
            first_file_by_hash.setdefault(content_hash, file)
        unique_files.update(first_file_by_hash.values())
    return unique_files
