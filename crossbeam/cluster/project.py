"""Selects the files of a user's project that go into a launch's snapshot."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pathspec

from crossbeam.config import recipes
from crossbeam.data import files
from crossbeam.errors import InputError

MAX_TOTAL_BYTES = 200 * 10**6
MAX_FILE_COUNT = 50_000
TOOL_DIRECTORY_NAMES = (".git", "__pycache__", "node_modules", ".projects")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")  # These identify a virtual environment.
SECRET_NAME_PATTERN = re.compile(
    r"""(.*/)?( \.env(rc|[.-].*)? | .*\.(env|pem|key|p12|pfx|jks|keystore|tfstate|tfvars)
    | id_(rsa|dsa|ecdsa|ed25519).* | [._]netrc | \.(pypirc|npmrc|pgpass|boto|s3cfg|git-credentials)
    | \.(ssh|aws|kube|docker|gnupg|azure)(/.*)? | kubeconfig.* | kaggle\.json
    | [^/]*(credentials?|secrets?|api[_-]?keys?|service[_-]?account)
      (\.(json|ya?ml|toml|ini|cfg|txt|csv))?
    | \.?(secrets?|credentials?)/.*(?<!\.py) | client_secret.*\.json
    | ([^/]*[._-])?token(\.txt|\.json)? )""",
    re.IGNORECASE | re.VERBOSE,
)
SECRET_CONTENT_PATTERN = re.compile(
    rb"PRIVATE KEY-----(\s|\\n)+[\w+/]{20}|\bAKIA[A-Z2-7]{16}\b|\b(hf|ghp)_[A-Za-z0-9]{34,}\b"
    rb"|\bgithub_pat_\w{40}|\bsk-(proj|ant)-[\w-]{40}"
)


class _IgnoreFile(NamedTuple):
    """The patterns of a .gitignore file, and the directory that they are relative to."""

    directory: Path
    patterns: pathspec.PathSpec


class Project:
    """The files of the project that contains a config file, read into memory.

    The project is the nearest directory above the config with a pyproject.toml or a git repository.
    If there is none, it consists only of the config and the modules beside it that it imported.

    Attributes:
        config_path: The absolute path of the config file.
        root: The project's directory, or else the config's.
        includes_directory_tree: False if only `imported_files` are included.
        imported_files: The config, and the modules under `root` that this process has imported.
        contents: The content of each included file, by its path relative to `root`.
        secret_names: The relative paths of the files that were excluded as probable secrets.
    """

    def __init__(self, config_path: Path, data_paths: Iterable[str], workdir: str) -> None:
        """Reads the project. The config must have been loaded, so that its imports are known.

        Args:
            config_path: The absolute path of the config file.
            data_paths: The paths and glob patterns of the data. If the project is too large with
                these files, they are excluded, and jobs read them at their original paths.
            workdir: The launch's workdir, which is excluded.

        Raises:
            InputError: The project is too large, or an imported module appears to contain a secret.
        """
        project_root = recipes.find_project_root(config_path)
        self.config_path = config_path
        self.root = project_root or config_path.parent
        self.includes_directory_tree = project_root is not None
        self._workdir = Path(workdir)
        self.imported_files = {config_path, *self._find_imported_files()}
        self.contents: dict[str, bytes] = {}
        self.secret_names: list[str] = []
        for file in self._select_files(data_paths):
            self._add_file(file)

    def get_relative_path(self, path: Path | str) -> str:
        """Returns `path` relative to `root`. The result starts with `..` if it is outside."""
        return os.path.relpath(path, self.root)

    def contains_data(self, data_path: str) -> bool:
        """Returns whether `data_path` matches local files, all of which are in `contents`."""
        names = list(map(self.get_relative_path, _list_local_files(data_path)))
        return bool(names) and all(name in self.contents for name in names)

    def list_excluded_paths(self) -> list[str]:
        """Returns the topmost excluded files and directories, except secrets and tools' files."""
        included_directories = {parent for name in self.contents for parent in Path(name).parents}
        excluded_names = []
        for directory in included_directories:
            for name in map(self.get_relative_path, (self.root / directory).iterdir()):
                is_included = name in self.contents or Path(name) in included_directories
                is_secret = name in self.secret_names or SECRET_NAME_PATTERN.fullmatch(name)
                if not (is_included or is_secret or Path(name).name in TOOL_DIRECTORY_NAMES):
                    excluded_names.append(name)
        return sorted(excluded_names)

    def list_import_directories(self) -> list[str]:
        """Returns the directories from which the project's top-level modules were imported."""
        directories = []
        for module_name, file_name in _list_module_files():
            file = Path(file_name)
            if "." not in module_name and file in self.imported_files:
                module_path = file.parent if file.stem == "__init__" else file
                directories.append(module_path.parent)
        return [
            self.get_relative_path(directory)
            for directory in dict.fromkeys(directories)
            if directory.is_relative_to(self.root)
        ]

    def _find_imported_files(self) -> Iterator[Path]:
        """Yields the imported source files under `root`, other than installed packages'."""
        installation_directories = [
            Path(sysconfig.get_path("stdlib")),
            Path(sysconfig.get_path("purelib")),
            Path(__file__).parents[1],  # crossbeam itself.
        ]
        for _, file_name in _list_module_files():
            is_project_source = file_name.startswith(f"{self.root}/") and file_name.endswith(".py")
            if not is_project_source or not os.path.exists(file_name):
                continue
            file = Path(file_name)
            if not any(map(file.is_relative_to, installation_directories)):
                yield file

    def _select_files(self, data_paths: Iterable[str]) -> list[Path]:
        """Returns the files to include, sorted, before secrets are removed."""
        candidates = set(self.imported_files)
        if self.includes_directory_tree:
            candidates.update(self._list_unignored_files())
        sizes = {file: file.stat().st_size for file in candidates}
        if sum(sizes.values()) > MAX_TOTAL_BYTES:
            data_files = {Path(file) for path in data_paths for file in _list_local_files(path)}
            sizes = {file: size for file, size in sizes.items() if file not in data_files}
        self._validate_size(sizes)
        return sorted(sizes)

    def _validate_size(self, sizes: Mapping[Path, int]) -> None:
        """Raises InputError if the files exceed `MAX_TOTAL_BYTES` or `MAX_FILE_COUNT`."""
        total_bytes = sum(sizes.values())
        if total_bytes <= MAX_TOTAL_BYTES and len(sizes) <= MAX_FILE_COUNT:
            return
        largest_files = sorted(sizes, key=lambda file: -sizes[file])[:3]
        largest_summary = ", ".join(
            f"{self.get_relative_path(file)} ({sizes[file] / 1e6:.0f} MB)" for file in largest_files
        )
        raise InputError(
            f"the project {self.root} has {len(sizes):,} files of {total_bytes / 1e6:.0f} MB, and "
            f"the limits are {MAX_FILE_COUNT:,} files and {MAX_TOTAL_BYTES / 1e6:.0f} MB; the "
            f"largest are {largest_summary}; add the files that jobs do not need to .gitignore"
        )

    def _add_file(self, file: Path) -> None:
        """Adds `file` to `contents`, or to `secret_names` if it appears to be a secret."""
        name = self.get_relative_path(file)
        content = file.read_bytes()
        link_target_name = file.resolve().name
        has_secret_name = any(map(SECRET_NAME_PATTERN.fullmatch, [name, link_target_name]))
        if not has_secret_name and not SECRET_CONTENT_PATTERN.search(content):
            self.contents[name] = content
        elif file in self.imported_files:
            raise InputError(
                f"{file} appears to contain a secret, so it cannot be included in the snapshot; "
                "read the secret from an environment variable"
            )
        else:
            self.secret_names.append(name)

    def _list_unignored_files(self) -> Iterable[Path]:
        """Returns the files that are not ignored, whether or not they are committed."""
        # git is preferred, since it knows the global ignore rules and the force-added files.
        git_files = _list_git_files(self.root)
        if self.config_path not in git_files:
            return self._walk_directory(self.root, [])
        subdirectories = {
            parent for file in git_files for parent in file.parents if self.root in parent.parents
        }
        excluded = set(filter(self._is_excluded_directory, subdirectories))
        return [file for file in git_files if excluded.isdisjoint(file.parents)]

    def _walk_directory(
        self, directory: Path, ignore_files: Sequence[_IgnoreFile]
    ) -> Iterator[Path]:
        """Yields the unignored files under `directory`. `ignore_files` has the innermost first."""
        gitignore_path = directory / ".gitignore"
        if gitignore_path.is_file():
            lines = gitignore_path.read_text("utf-8-sig").splitlines()
            patterns = pathspec.GitIgnoreSpec.from_lines(lines)
            ignore_files = [_IgnoreFile(directory, patterns), *ignore_files]
        for entry in directory.iterdir():
            if _is_ignored(entry, ignore_files):
                continue
            if entry.is_file():
                yield entry
            elif entry.is_dir() and not self._is_excluded_directory(entry):
                yield from self._walk_directory(entry, ignore_files)

    def _is_excluded_directory(self, directory: Path) -> bool:
        """Returns True for a tool's directory, a virtual environment, a link, a run or a cache."""
        return (
            directory.name in TOOL_DIRECTORY_NAMES
            or directory == self._workdir
            or any((directory / marker).exists() for marker in ENVIRONMENT_MARKERS)
            or directory.is_symlink()
            or files.is_crossbeam_directory(str(directory))
        )


def _is_ignored(path: Path, ignore_files: Sequence[_IgnoreFile]) -> bool:
    """Returns whether `path` is ignored, by the first of `ignore_files` that matches it."""
    suffix = "/" if path.is_dir() else ""
    for directory, patterns in ignore_files:
        is_ignored = patterns.check_file(f"{path.relative_to(directory)}{suffix}").include
        if is_ignored is not None:
            return is_ignored
    return False


def _list_module_files() -> Iterator[tuple[str, str]]:
    """Yields the name and the `__file__` of each imported module that has one."""
    for module_name, module in list(sys.modules.items()):
        # Reading `__dict__` avoids the `__getattr__` of a lazy module, which may import more.
        if file_name := getattr(module, "__dict__", {}).get("__file__"):
            yield module_name, file_name


def _list_local_files(data_path: str) -> list[str]:
    """Returns the files on this machine that a path or glob pattern in a data setting names."""
    if "://" in data_path:
        return []
    data_files = []
    try:
        for match in files.find_matches(data_path):
            data_files.extend(files.list_data_files(match) if os.path.isdir(match) else [match])
    except InputError:
        return []
    return data_files


def _list_git_files(root: Path) -> set[Path]:
    """Returns the tracked or unignored files under `root`, including in nested repositories."""
    if not shutil.which("git"):
        return set()
    argv = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    output = subprocess.run(argv, cwd=root, capture_output=True).stdout
    entries = {root / os.fsdecode(name) for name in output.split(b"\0") if name}
    git_files = set(filter(Path.is_file, entries))
    for entry in entries:
        if (entry / ".git").exists() and not entry.is_symlink():
            git_files |= _list_git_files(entry)
    return git_files
