"""Telling whether a user's function has been edited since a run began."""

import hashlib
import inspect
import types
from contextlib import suppress
from functools import partial
from typing import Any


def digest(function: Any) -> str:
    """Changes with a function's code, and with the numbers, text and functions that it uses."""
    parts, waiting, met = [], [function], {}
    while waiting:
        if id(x := waiting.pop()) in met:
            continue
        met[id(x)] = x
        if isinstance(x, types.CodeType):
            parts.append(repr((x.co_code, x.co_names)))
            waiting += x.co_consts
        elif isinstance(x, types.FunctionType) and "site-packages" not in x.__code__.co_filename:
            waiting += [x.__code__, x.__defaults__]
            with suppress(ValueError):  # a variable that has no value yet
                used = inspect.getclosurevars(x)
                waiting += [*used.nonlocals.values(), *used.globals.values()]
        elif isinstance(x, partial | types.MethodType):
            waiting += (
                [x.func, x.args, *x.keywords.values()] if isinstance(x, partial) else [x.__func__]
            )
        elif isinstance(x, tuple):
            waiting += x
        elif x is function:
            waiting += [type(x).__call__, *getattr(x, "__dict__", {}).values()]
        elif type(x) in (int, float, str):
            parts.append(repr(x))
    return hashlib.blake2b("".join(parts).encode(), digest_size=8).hexdigest()
