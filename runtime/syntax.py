"""Code as text in which comments, docstrings, annotations and layout play no part."""

import ast
import functools
import hashlib
import itertools
import linecache
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

_IGNORED_FIELDS = "annotation", "returns", "type_comment", "type_params", "kind", "ctx"


def short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()


def _add_words(node: Any, words: list[str]) -> None:
    """Write a syntax tree as words that are the same in every version of Python."""
    if isinstance(node, list):
        for item in node:
            _add_words(item, words)
    elif not isinstance(node, ast.AST):
        words.append(ascii(node))
    elif not (_is_docstring(node) or isinstance(node, ast.Import | ast.ImportFrom)):
        words.append(type(node).__name__)
        for name, value in ast.iter_fields(node):
            if name not in _IGNORED_FIELDS and value is not None and value != []:
                words.append(name)
                _add_words(value, words)
                words.append(";")


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _as_text(nodes: list[Any]) -> str:
    words: list[str] = []
    _add_words(nodes, words)
    return " ".join(words)


def of_file(path: Path) -> str:
    return _of_source(path.read_bytes())


@functools.cache
def _of_source(source: bytes) -> str:
    return _as_text(ast.parse(source).body)


@functools.cache
def of_function(code: CodeType) -> str:
    """Return a function's syntax or, if no file holds the code that was loaded, its bytecode."""
    linecache.checkcache(code.co_filename)
    compiled, nodes = _functions_in("".join(linecache.getlines(code.co_filename)))
    if code in compiled and (place := (code.co_firstlineno, code.co_name)) in nodes:
        return _as_text(nodes[place])
    return " ".join(repr((x.co_code, x.co_names, _constants(x))) for x in _with_inner(code))


@functools.cache
def _functions_in(source: str) -> tuple[set[CodeType], dict[tuple[int, str], list[ast.AST]]]:
    """Return a file's compiled functions, and their syntax trees by (first line, name)."""
    try:
        tree = ast.parse(source)
        compiled = set(_with_inner(compile(tree, "", "exec", dont_inherit=True)))
    except SyntaxError:  # someone is editing it
        return set(), {}
    nodes: dict[tuple[int, str], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            nodes[first_line, node.name] = [node]
        elif isinstance(node, ast.Lambda):
            nodes.setdefault((node.lineno, "<lambda>"), []).append(node)
    return compiled, nodes


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _constants(code: CodeType) -> list[Any]:
    values = (x for x in code.co_consts if not isinstance(x, CodeType))
    return [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in values]


@functools.cache
def names_in(code: CodeType) -> list[str]:
    """Return the global names and the attributes that a function mentions."""
    return sorted({*itertools.chain.from_iterable(x.co_names for x in _with_inner(code))})


@functools.cache
def definitions_in(path: Path) -> dict[str, Any]:
    """Return the names that a file defines: a number as its value, and other code as None."""
    definitions: dict[str, Any] = {}
    for node in ast.parse(path.read_bytes()).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                definitions[name] = None
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(int() | float() as x)):
                definitions[name] = x
    return definitions
