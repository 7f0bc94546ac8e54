"""Finds the packages that a job needs, and pins them to the versions on this machine.

The snapshot is the archived copy of the user's project files from which a job runs.
"""

import ast
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from crossbeam.cluster.project import Project
from crossbeam.config import recipes
from crossbeam.errors import InputError

MAX_INCLUDE_DEPTH = 10  # The limit on nested `-r FILE` lines, which may form a cycle.


class PipInputs(NamedTuple):
    """The lines of pip's requirements file (the packages) and constraints file (the versions)."""

    requirements: list[str]
    constraints: list[str]


def find_project_requirements(project: Project) -> list[Requirement]:
    """Returns the packages, other than crossbeam, that `project` declares or imports.

    Raises:
        InputError: The project's pyproject.toml or requirements.txt cannot be parsed.
    """
    requirements = _read_declared_requirements(project) + _infer_imported_requirements(project)
    return [
        requirement
        for requirement in requirements
        if canonicalize_name(requirement.name) != "crossbeam"
    ]


def _read_declared_requirements(project: Project) -> list[Requirement]:
    """Returns the dependencies in pyproject.toml, or if there are none, in requirements.txt."""
    try:
        pyproject = tomllib.loads(_read_text(project, "pyproject.toml"))
        lines = pyproject.get("project", {}).get("dependencies")
        return list(map(Requirement, lines or _read_requirements_file(project, "requirements.txt")))
    except (tomllib.TOMLDecodeError, InvalidRequirement, UnicodeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise InputError(
            f"cannot parse the dependencies of {project.root}: {reason}; list them by name in "
            "pyproject.toml, or set --image"
        ) from None


def _read_text(project: Project, name: str) -> str:
    """Returns the text of a file in the project's snapshot, which is empty if it is missing."""
    return project.contents.get(name, b"").decode("utf-8-sig")


def _read_requirements_file(project: Project, name: str, depth: int = 0) -> Iterator[str]:
    """Yields the requirements in a file and its includes, except for the project itself."""
    for raw_line in _read_text(project, name).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)(#|--hash).*", "", raw_line).strip()
        include = re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line)
        is_project_itself = re.fullmatch(r"(-e\s*)?\./?(\[.*\])?", line)
        if include and depth < MAX_INCLUDE_DEPTH:
            included_name = os.path.normpath(os.path.join(os.path.dirname(name), include[1]))
            yield from _read_requirements_file(project, included_name, depth + 1)
        elif line and not is_project_itself:
            yield line


def _infer_imported_requirements(project: Project) -> list[Requirement]:
    """Returns the distributions of the third-party modules that the project's loaded files import.

    A module is skipped unless exactly one installed distribution provides it.
    """
    imported_modules = {
        module for file in project.imported_files for module in _parse_imports(file.read_bytes())
    }
    project_modules = _list_top_level_modules(project)
    third_party = imported_modules - project_modules - sys.stdlib_module_names - {"crossbeam"}
    if not third_party:
        return []
    distributions_by_module = metadata.packages_distributions()
    return [
        Requirement(distributions_by_module[module][0])
        for module in sorted(third_party)
        if len(set(distributions_by_module.get(module, ()))) == 1
    ]


def _list_top_level_modules(project: Project) -> set[str]:
    """Returns the names of the modules and packages that a job can import from the snapshot."""
    recipe_directories = recipes.get_import_directories(project.config_path)
    import_directories = {
        *project.list_import_directories(),
        *map(project.get_relative_path, recipe_directories),
    }
    source_files = [name for name in project.contents if name.endswith(".py")]
    return {
        os.path.relpath(name, directory).partition("/")[0].removesuffix(".py")
        for name in source_files
        for directory in import_directories
    }


def _parse_imports(source: bytes) -> Iterator[str]:
    """Yields the top-level module of each absolute import in `source`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def get_package_requirements(name: str, extras: Iterable[str] = ()) -> list[Requirement]:
    """Returns the direct requirements of an installed package with `extras`, without markers."""
    environments = [{"extra": extra} for extra in ("", *extras)]
    requirements = []
    for requirement in map(Requirement, metadata.requires(name) or []):
        if not requirement.marker or any(map(requirement.marker.evaluate, environments)):
            requirement.marker = None
            requirements.append(requirement)
    return requirements


def pin_requirements(direct_requirements: Iterable[Requirement]) -> PipInputs:
    """Returns pip's inputs for `direct_requirements`, with every installed dependency pinned.

    Raises:
        InputError: A package is installed from a local path.
    """
    requirement_lines: set[str] = set()
    versions: dict[str, str] = {}
    visited: set[str] = set()
    pending = [(requirement, True) for requirement in direct_requirements]
    while pending:
        requirement, is_direct = pending.pop()
        name = canonicalize_name(requirement.name)
        name_with_extras: str = name
        if requirement.extras:
            name_with_extras += f"[{','.join(sorted(requirement.extras))}]"
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # For example, CUDA's libraries on a laptop.
            if is_direct:
                requirement_lines.add(str(requirement))
            continue
        if url := _get_direct_url(distribution):
            requirement_lines.add(f"{name_with_extras} @ {url}")
        else:
            # No index has a local version such as 1.0+cpu, so the suffix is dropped.
            versions[name] = distribution.version.partition("+")[0]
            if is_direct:
                marker = f"; {requirement.marker}" if requirement.marker else ""
                requirement_lines.add(name_with_extras + marker)
        if name_with_extras not in visited:
            visited.add(name_with_extras)
            indirect_requirements = get_package_requirements(name, requirement.extras)
            pending.extend((indirect, False) for indirect in indirect_requirements)
    constraints = [f"{name}=={version}" for name, version in sorted(versions.items())]
    return PipInputs(sorted(requirement_lines), constraints)


def _get_direct_url(distribution: metadata.Distribution) -> str | None:
    """Returns the URL from which a package was installed, or None if it came from an index."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    if vcs_info := origin.get("vcs_info"):
        fragment = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}{fragment}"
    # A conda package records the directory in which it was built, although an index has it.
    if url.startswith("file:") and "conda" not in (distribution.read_text("INSTALLER") or ""):
        raise InputError(
            f"{distribution.name} is installed from a local path, which an image build cannot "
            "fetch; move it into the project, install it from an index or git, or set --image"
        )
    return url if url.startswith("http") else None
