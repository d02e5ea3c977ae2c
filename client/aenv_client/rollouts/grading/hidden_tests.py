"""What can be told of the hidden tests from their source, without running them."""

import ast
import math
import os
import posixpath
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from aenv_broker.errors import FileError
from aenv_client.rollouts.grading.grader import Content
from aenv_client.rollouts.grading.trees import guest_path


def is_test_file(path: str) -> bool:
    name = posixpath.basename(path)
    return fnmatchcase(name, "test*.py") or name.endswith("_test.py")


class HiddenTests:
    def __init__(self, files: Mapping[str, Content]) -> None:
        try:
            found = dict(_each_file(files))
            modules = {path: _parsed(found[path]) for path in found if path.endswith(".py")}
        except OSError as error:
            raise FileError(f"cannot read {error.filename}: {error.strerror}") from None
        self.files = frozenset(found)
        self.cases = {
            path: dict(_cases_under(module, "", 1)) if module else {"": None}
            for path, module in modules.items()
            if is_test_file(path)
        }
        """For each test file, its functions, with how many cases each has if that is plain."""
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


def _parsed(content: Content) -> ast.Module | None:
    source = content if isinstance(content, str | bytes) else Path(content).read_bytes()
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # perhaps only for this Python
        return None


def _imports(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def _cases_under(node: ast.AST, prefix: str, times: int | None) -> Iterator[tuple[str, int | None]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield from _cases_under(child, f"{prefix}{child.name}::", _times(child, times))
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _cases_under(child, prefix, times)
        elif child.name.startswith("test"):
            yield prefix + child.name, _times(child, times)


def _times(
    node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef, outer: int | None
) -> int | None:
    lengths = []
    for mark in node.decorator_list:
        match mark:
            case ast.Call(
                ast.Attribute(attr="parametrize"), [_, ast.List(cases) | ast.Tuple(cases)]
            ):
                if any(isinstance(case, ast.Starred) for case in cases):
                    return None
                lengths.append(len(cases))
            case ast.Call(ast.Attribute(attr="parametrize")):
                return None
    return outer and outer * math.prod(lengths)
