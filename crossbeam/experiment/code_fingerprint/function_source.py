"""Recovers the normalized source text of a function that is loaded in this process."""

import ast
import dis
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

# These depend on line numbers, or on whether a notebook compiled each statement separately.
IGNORED_INSTRUCTIONS = ("NOP", "PUSH_NULL", "EXTENDED_ARG")


def get_source(code: CodeType) -> str:
    """Returns the source of `code` without comments, docstrings or formatting.

    Returns its disassembly if no source compiles to `code`: it was typed at a prompt, or its file
    was edited after it was imported. Notebook cells are in `linecache`, as files are.
    """
    linecache.checkcache(code.co_filename)
    module_source = "".join(linecache.getlines(code.co_filename))
    disassembly = _disassemble(code)
    for compiled, source in _index_functions(module_source).get(code.co_name, ()):
        if _disassemble(compiled) == disassembly:
            return source
    return disassembly


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yields `code` and the code of each function that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def find_imports(code: CodeType) -> Iterator[str]:
    """Yields the module names in the import statements of `code`, with dots if relative."""
    for nested_code in walk_code(code):
        instructions = [
            instruction
            for instruction in dis.get_instructions(nested_code)
            if instruction.opname != "EXTENDED_ARG"
        ]
        operands = [instruction.argval for instruction in instructions]
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, members, name = operands[index - 2 : index + 1]
                module = "." * level + name
                yield module
                separator = "." if name else ""
                yield from (module + separator + member for member in members or ())


@functools.lru_cache(maxsize=32)
def _index_functions(module_source: str) -> dict[str, list[tuple[CodeType, str]]]:
    """Returns the code and normalized source of each function in a module, by function name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(module_source)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module_code = compile(tree, "<source>", "exec", flags, dont_inherit=True)
    except SyntaxError:
        return {}
    nodes = list(ast.walk(tree))
    for node in nodes:
        _remove_docstring(node)
    sources: dict[tuple[str, int], str] = defaultdict(str)
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in [node, *node.decorator_list])
            sources[node.name, first_line] += ast.unparse(node)
        elif isinstance(node, ast.Lambda):
            sources["<lambda>", node.lineno] += ast.unparse(node)
    functions = defaultdict(list)
    for code in walk_code(module_code):
        if source := sources.get((code.co_name, code.co_firstlineno)):
            functions[code.co_name].append((code, source))
    return functions


def _remove_docstring(node: ast.AST) -> None:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return
    if ast.get_docstring(node) is not None:
        node.body = node.body[1:] or [ast.Pass()]


def _disassemble(code: CodeType) -> str:
    """Returns the instructions of `code` as text that is independent of lines and addresses."""
    lines = [code.co_qualname]
    for nested_code in walk_code(code):
        for instruction in dis.get_instructions(nested_code):
            if instruction.opname in IGNORED_INSTRUCTIONS:
                continue
            operand = instruction.argval
            if instruction.opcode in dis.hasjrel or isinstance(operand, CodeType):
                operand = None
            elif isinstance(operand, frozenset):
                operand = sorted(map(repr, operand))
            lines.append(f"{instruction.opname} {operand!r}")
    return "\n".join(lines)
