"""Whether code is as the back ends know it. Only then may they stand in for it, or record it.

It is known by a digest of its syntax, so comments, docstrings, annotations and layout are free.
Whoever changes it and the back ends alike runs tools/renew_digests.py.
"""

import ast
import functools
import hashlib
import inspect
import itertools
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from backends.digests import DIGESTS

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_KNOWN = {"", *DIGESTS.values()}
_FREE = "annotation", "returns", "type_comment", "type_params", "kind", "ctx"
_TORCH = str(Path(torch.__file__).parent) + os.sep


def _words(node: Any) -> Iterator[str]:
    """Alike in every version of Python, and wherever the package is imported from."""
    docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif not isinstance(node, ast.AST):
        yield ascii(node)
    elif not docstring and not isinstance(node, ast.Import | ast.ImportFrom):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in _FREE and value is not None and value != []:
                yield from (name, *_words(value), ";")


@functools.cache
def _syntax(code: CodeType) -> str:
    if code.co_filename.startswith(_TORCH):
        return ""
    try:
        return " ".join(_words(ast.parse(textwrap.dedent(inspect.getsource(code))).body))
    except (OSError, SyntaxError):  # it was typed in, or is a lambda in a longer line
        return "unknown"


def _names(code: CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return sorted({*code.co_names, *itertools.chain(*map(_names, inner))})


def _lookups(thing: Any) -> list[tuple[Any, str]]:
    """(namespace, name) of a class's methods, and of the functions that those or `thing` call."""
    found: list[tuple[Any, str]] = [] if isinstance(thing, type) else [({"": thing}, "")]
    if isinstance(thing, type):
        for base in thing.__mro__[:-1]:
            # Python 3.14 keeps a class's annotations in a function.
            methods = (k for k, x in vars(base).items() if callable(x) and "__annotate" not in k)
            names = ["forward"] if base.__module__.startswith("torch.") else sorted(methods)
            found += [(vars(base), name) for name in names if name in vars(base)]
    for space, name in found:  # which grows
        if isinstance(function := space[name], FunctionType) and _syntax(function.__code__):
            called = (x for x in _names(function.__code__) if x in function.__globals__)
            for x in (x for x in called if isinstance(function.__globals__[x], FunctionType)):
                if not any(space is function.__globals__ and name == x for space, name in found):
                    found.append((function.__globals__, x))
    return found


@functools.cache
def digest(thing: Any) -> str:
    """Of a class or a function. It is empty for torch's own."""
    functions = (space[name] for space, name in _lookups(thing))
    text = "".join(_syntax(x.__code__) if isinstance(x, FunctionType) else "?" for x in functions)
    return text and hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def digest_of(paths: list[Path]) -> str:
    """Of whole files."""
    words = (word for path in paths for word in _words(ast.parse(path.read_bytes()).body))
    return hashlib.blake2b(" ".join(words).encode(), digest_size=6).hexdigest()


def is_known(thing: Any) -> bool:
    """Of a class or a function."""
    return isinstance(thing, type | FunctionType) and digest(thing) in _KNOWN


def is_tapped(module: nn.Module) -> bool:
    """Whether this one module has hooks, or a method of its own."""
    own = vars(module)
    return any(own[name] for name in _HOOKS) or "forward" in own or "mix" in own


def is_intact(module: nn.Module) -> bool:
    """Of the module itself, whatever is inside it."""
    return is_known(type(module)) and not is_tapped(module)


def everything_is_hooked() -> bool:
    return any(_GLOBAL_HOOKS)


class Watch:
    """Notices, quickly enough for every step, that a network's code, hooks or modules change."""

    def __init__(self, net: nn.Module, *more: Any) -> None:
        digest.cache_clear()
        modules = list(net.modules())
        things = {*map(type, modules), *more}
        self.lookups = [pair for thing in things for pair in _lookups(thing)]
        self.sized = [vars(x) for x in (*modules, *things) if hasattr(x, "__dict__")]
        self.sized += [vars(module)[name] for module in modules for name in _HOOKS]
        self.children = [module._modules.values() for module in modules if module._modules]
        self.before = self._state()

    def _state(self) -> Any:
        functions = [space.get(name) for space, name in self.lookups]
        return functions, sum(map(len, self.sized)), [*itertools.chain(*self.children)]

    def has_changed(self) -> bool:
        return self._state() != self.before
