"""Detects edited code, which a back end must neither replace nor record.

Only the code that a pass runs counts, and it is compared by a hash of its syntax. So constructors,
comments and layout may change. After changing both the code and the back ends, run
tools/renew_digests.py.
"""

import functools
import inspect
import os
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends.digests import DIGESTS
from runtime import syntax

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
_KNOWN = {"", *DIGESTS.values()}
_TORCH = str(Path(torch.__file__).parent) + os.sep
# The methods by which a module is run. The others count if these call them.
_ENTRIES = ["__call__", "forward", "train", "mix", "operations"]
# The functions of torch that the plain modules call, and that the fast paths do without.
_TORCH_FUNCTIONS = {
    F: "relu conv2d batch_norm max_pool2d avg_pool2d pad",
    torch: "relu relu_ batch_norm max_pool2d cat",
    Tensor: "relu softmax mean",
}


class Lookup(NamedTuple):
    """Where a function is found when the code runs."""

    owner: type | None  # the class, or None for a global function
    namespace: Any
    name: str

    @property
    def function(self) -> Any:
        value = self.namespace.get(self.name)
        return value.fget if isinstance(value, property) else getattr(value, "__func__", value)


def lookups(thing: Any) -> list[Lookup]:
    """Return all functions that run when a module of this class, or this function, is called."""
    found: dict[tuple[int, str], Lookup] = {}
    if isinstance(thing, type):
        for name in _ENTRIES:
            _add_methods(thing, name, found)
    else:
        kind = type(thing.__self__) if inspect.ismethod(thing) else None
        _add(Lookup(None, {"": thing}, ""), kind, found)
    return list(found.values())


def _add_methods(kind: type, name: str, found: dict[tuple[int, str], Lookup]) -> None:
    """Add every base's method of this name, since `super()` may reach it."""
    for base in kind.__mro__[:-1]:
        if base is nn.Module and name not in _ENTRIES and not name.startswith("_"):
            continue  # such as `to`, which a pass calls only on tensors
        if callable((lookup := Lookup(base, vars(base), name)).function):
            _add(lookup, kind, found)


def _add(lookup: Lookup, kind: type | None, found: dict[tuple[int, str], Lookup]) -> None:
    """Add a function, and the methods of `kind` and the global functions that it names."""
    if (key := (id(lookup.owner or lookup.namespace), lookup.name)) in found:
        return
    found[key], function = lookup, lookup.function
    if isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
        _add(Lookup(None, vars(function), "__wrapped__"), kind, found)
    if not isinstance(function, FunctionType) or (inner and _is_torchs(function)):
        return
    for name in syntax.names_in(function.__code__):
        if kind:
            _add_methods(kind, name, found)
        if not _is_torchs(function) and isinstance(function.__globals__.get(name), FunctionType):
            _add(Lookup(None, function.__globals__, name), None, found)


def _is_torchs(function: Any) -> bool:
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(_TORCH)
    return inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)


def _as_text(lookup: Lookup) -> str:
    """Return a function's syntax, or "" if it is torch's own and in its own place."""
    function, owner = lookup.function, lookup.owner.__name__ if lookup.owner else ""
    if _is_torchs(function):
        is_moved = lookup.name == "forward" and lookup.owner is not nn.Module
        return "?" if is_moved and function.__qualname__ != f"{owner}.forward" else ""
    if not isinstance(function, FunctionType):
        return "?"
    return f"{owner}.{lookup.name}: {syntax.of_function(function.__code__)}"


def digest(thing: Any) -> str:
    """Hash the code that a module's class, a method or a function runs. For torch's it is ""."""
    text = "".join(sorted(map(_as_text, lookups(thing))))
    return text and syntax.short_hash(text)


digest_of_class: Any = functools.cache(digest)


def forget() -> None:
    """Look at all classes anew, since they may have been patched."""
    digest_of_class.cache_clear()
    _methods_of.cache_clear()


def is_known(thing: Any) -> bool:
    """Tell whether a module's class, a method or a function is unedited."""
    if isinstance(thing, type):
        return digest_of_class(thing) in _KNOWN
    if inspect.ismethod(thing):
        called = {lookup.name for lookup in lookups(thing) if lookup.owner}
        if called & vars(thing.__self__).keys():  # one of them has been set on the instance
            return False
    return digest(thing) in _KNOWN


@functools.cache
def _methods_of(kind: Any) -> frozenset[str]:
    return frozenset(lookup.name for lookup in lookups(kind) if lookup.owner)


def has_hooks_or_patches(module: nn.Module) -> bool:
    """Tell whether this one module has hooks, is compiled, or has a method set on the instance."""
    own = vars(module)
    kind: Any = type(module)
    is_patched = not _methods_of(kind).isdisjoint(own) or own.get("_compiled_call_impl")
    return bool(is_patched) or any(own[name] for name in HOOKS)


def is_intact(module: nn.Module) -> bool:
    """Tell whether a module itself is unedited, whatever its children are."""
    return is_known(type(module)) and not has_hooks_or_patches(module)


def patched_in_torch() -> list[str]:
    """Return the names of those of torch's basic functions that have been replaced."""
    functions = (
        (name, getattr(owner, name))
        for owner, names in _TORCH_FUNCTIONS.items()
        for name in names.split()
    )
    return [f"torch's {name}" for name, x in functions if not _is_torchs(x) or x.__name__ != name]


def everything_is_edited() -> bool:
    """Tell whether there is a hook on all modules, or a patch of a function that they all call."""
    return any(_GLOBAL_HOOKS) or bool(patched_in_torch())
