"""What can be told of the hidden tests from their source, without running them."""

import ast
import math
import os
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from aenv_broker.errors import FileError
from aenv_client.rollouts.grading.grader import Content
from aenv_client.rollouts.grading.trees import guest_path

Cases = int | Literal["from data", "unknown"]
"""How many a test has. Those from data do not depend on the agent's code, but may on its files."""

_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITION = _FUNCTION | ast.ClassDef
_TRUSTED = sys.stdlib_module_names - {"importlib", "runpy", "subprocess", "sys"} | {"pytest"}
_JAVASCRIPT = re.compile(r"\S+\.[cm]?[jt]sx?")
_TITLE = re.compile(
    r"""^([ \t]*)(?:await )?(?:test|it)\(\s*(['"])([^\\\n]+?)\2\s*,""", re.MULTILINE
)
_NOT_CODE = re.compile(r"/\*.*?\*/|`[^`]*`", re.DOTALL)
_CONDITION = re.compile(r"\b(if|skip|todo|only)\b")


def is_test_file(path: str) -> bool:
    name = posixpath.basename(path)
    return fnmatchcase(name, "test*.py") or name.endswith("_test.py")


def is_javascript_test(path: str) -> bool:
    return bool(_JAVASCRIPT.fullmatch(path)) and ("test" in path or "spec" in path)


class HiddenTests:
    def __init__(self, files: Mapping[str, Content]) -> None:
        try:
            found = dict(_each_file(files))
            modules = {path: _parsed(found[path]) for path in found if path.endswith(".py")}
            self.titles = {path: _titles(found[path]) for path in found if is_javascript_test(path)}
            """For each JavaScript file, the tests that it is sure to have."""
        except OSError as error:
            raise FileError(f"cannot read {error.filename}: {error.strerror}") from None
        self.files = frozenset(found)
        self.cases: dict[str, dict[str, Cases]] = {
            path: _cases(module) if module else {"": "unknown"}
            for path, module in modules.items()
            if is_test_file(path)
        }
        """For each test file, its functions."""
        self.imports = {
            name for module in filter(None, modules.values()) for name in _imports(module)
        }


def _each_file(files: Mapping[str, Content]) -> Iterator[tuple[str, Content]]:
    for target, content in files.items():
        if isinstance(content, os.PathLike) and (folder := Path(content)).is_dir():
            for file in filter(Path.is_file, folder.rglob("*")):
                yield f"{guest_path(target)}/{file.relative_to(folder).as_posix()}", file
        else:
            yield guest_path(target), content


def _source(content: Content) -> str | bytes:
    return content if isinstance(content, str | bytes) else Path(content).read_bytes()


def _titles(content: Content) -> list[str]:
    code = _NOT_CODE.sub("", os.fsdecode(_source(content)))
    is_plain = not _CONDITION.search(code)
    return [title for indent, _, title in _TITLE.findall(code) if is_plain or not indent]


def _parsed(content: Content) -> ast.Module | None:
    try:
        return ast.parse(_source(content))
    except (SyntaxError, ValueError, RecursionError):  # perhaps only for this Python
        return None


def _imports(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def _functions_under(
    node: ast.AST, prefix: str, marks: list[ast.expr]
) -> Iterator[tuple[str, list[ast.expr]]]:
    """Each test function, with its decorators and its classes'."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            inner = marks + child.decorator_list
            yield from _functions_under(child, f"{prefix}{child.name}::", inner)
        elif not isinstance(child, _FUNCTION):
            yield from _functions_under(child, prefix, marks)
        elif child.name.startswith("test"):
            yield prefix + child.name, marks + child.decorator_list


def _cases(module: ast.Module) -> dict[str, Cases]:
    swayed = _names_that_the_work_could_sway(module)
    return {name: _count(marks, swayed) for name, marks in _functions_under(module, "", [])}


def _count(marks: list[ast.expr], swayed: set[str]) -> Cases:
    lengths, is_computed = [], False
    for mark in marks:
        match mark:
            case ast.Call(
                ast.Attribute(attr="parametrize"), [_, ast.List(cases) | ast.Tuple(cases)]
            ) if not any(isinstance(case, ast.Starred) for case in cases):
                lengths.append(len(cases))
            case ast.Call(ast.Attribute(attr="parametrize")):
                if "*" in swayed or swayed & _names(mark):
                    return "unknown"
                is_computed = True
    return "from data" if is_computed else math.prod(lengths)


def _names_that_the_work_could_sway(module: ast.Module) -> set[str]:
    """What comes from outside the standard library, and all that a statement mixes with that."""
    swayed = {"__import__", "exec", "eval"}
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            swayed.update(*(_names(each) for each in node.names if each.name not in _TRUSTED))
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module not in _TRUSTED):
            swayed |= _names(node)
    statements = [
        (_names(each), {each.name} if isinstance(each, _DEFINITION) else _names(each))
        for each in module.body
        if not isinstance(each, ast.Import)
    ]
    while more := {n for reads, sets in statements if reads & swayed for n in sets} - swayed:
        swayed |= more
    return swayed


def _names(node: ast.AST) -> set[str]:
    names = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Name):
            names.add(each.id)
        elif isinstance(each, ast.alias):
            names.add(each.asname or each.name.partition(".")[0])
    return names
