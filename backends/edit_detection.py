"""Detects edited code, which a back end must neither replace nor record.

Code is compared by a hash of its syntax, so comments, docstrings, annotations and layout may
change. After changing both the code and the back ends, run tools/renew_digests.py.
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
_Lookup = tuple[Any, str]  # a namespace, and the name of a function in it
_TORCH = str(Path(torch.__file__).parent) + os.sep


def _words(node: Any) -> Iterator[str]:
    """Yield a syntax tree as words that are the same in every version of Python."""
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


def _lookups(thing: Any) -> list[_Lookup]:
    """Return where to find a function or a class's methods, and every function that they call."""
    own = _methods(thing) if isinstance(thing, type) else [({"": thing}, "")]
    lookups = own.copy()
    for namespace, name in own:
        _add_callees(namespace[name], lookups)
    return lookups


def _methods(kind: type) -> list[_Lookup]:
    """Of torch's own classes only `forward` counts."""
    lookups: list[_Lookup] = []
    for base in kind.__mro__[:-1]:
        # Python 3.14 keeps a class's annotations in a function.
        methods = (k for k, x in vars(base).items() if callable(x) and "__annotate" not in k)
        names = ["forward"] if base.__module__.startswith("torch.") else sorted(methods)
        lookups += [(vars(base), name) for name in names if name in vars(base)]
    return lookups


def _add_callees(function: Any, lookups: list[_Lookup]) -> None:
    """Add the global functions that `function` names, and those that they name in turn."""
    if not isinstance(function, FunctionType) or not _syntax(function.__code__):
        return
    namespace = function.__globals__
    for name in _names(function.__code__):
        is_listed = any(other is namespace and x == name for other, x in lookups)
        if isinstance(namespace.get(name), FunctionType) and not is_listed:
            lookups.append((namespace, name))
            _add_callees(namespace[name], lookups)


@functools.cache
def digest(thing: Any) -> str:
    """Hash a class or a function, with the functions that it calls. For torch's own it is ""."""
    functions = (space[name] for space, name in _lookups(thing))
    text = "".join(_syntax(x.__code__) if isinstance(x, FunctionType) else "?" for x in functions)
    return text and hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def digest_of(paths: list[Path]) -> str:
    """Hash the syntax of whole files."""
    text = " ".join(filter(None, (_syntax_of_file(path.read_bytes()) for path in paths)))
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


@functools.cache
def _syntax_of_file(source: bytes) -> str:
    return " ".join(_words(ast.parse(source).body))


def is_known(thing: Any) -> bool:
    """Tell whether a class or a function is unedited."""
    return isinstance(thing, type | FunctionType) and digest(thing) in _KNOWN


def has_hooks_or_patches(module: nn.Module) -> bool:
    """Tell whether this one module has hooks, or a method that was set on the instance."""
    own = vars(module)
    return any(own[name] for name in _HOOKS) or "forward" in own or "mix" in own


def is_intact(module: nn.Module) -> bool:
    """Tell whether a module itself is unedited, whatever its children are."""
    return is_known(type(module)) and not has_hooks_or_patches(module)


def everything_is_hooked() -> bool:
    return any(_GLOBAL_HOOKS)


class Watch:
    """Notices a change of a network's code, hooks or modules, quickly enough for every step."""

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
