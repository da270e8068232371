"""Which code a run uses: the state of evnas's files, and what a user's program has replaced.

A program may subclass or patch evnas, as docs/research.md shows. We call that *own code*. A run
that began with own code continues only with it.
"""

import dataclasses
import functools
import inspect
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

import evolution
import operations
from runtime import spaces, syntax
from runtime.presets import Settings, words
from utils import DeadEnd, say

_ROOT = Path(__file__).resolve().parents[1]
_LIBRARIES = {"torch", "torchvision", "numpy", "PIL", "tqdm", "typing_extensions"}
_LIBRARIES |= sys.stdlib_module_names

# The modules and packages that decide a result, by the part of the work that they do.
_NETWORKS = """operations model whole_networks runtime.training runtime.batches
    runtime.evaluation torch""".split()
_SEARCH = """train_search evolution novelty search_extras runtime.fitness runtime.selection
    runtime.search_state""".split()
_SUPERNET = ["model_search", "train_search.Supernet", "weight_sharing"]
_TRAINING = ["train_final", "train_imagenet"]
_DECIDING = ["genotypes", "runtime.spaces", *_NETWORKS, *_SEARCH, *_SUPERNET, *_TRAINING]
# The rest of evnas. Its files can change a result, but a patch there is taken for bookkeeping.
_SUPPORTING = ["runtime", "loading", "nasbench", "experiments"]
_NEUTRAL = "backends export utils checkpoints evaluate experiment visualize".split()


def of_run(flags: Any) -> Settings:
    """Return the entry `code` of config.json."""
    return {"commit": _commit(), "digest": digest_of_files(), "own": own_code(flags)}


@functools.cache
def _commit() -> str | None:
    try:
        command = ["git", "-C", str(_ROOT), "rev-parse", "HEAD"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def digest_of_files(root: Path = _ROOT) -> str:
    """Hash the files that a result depends on. Comments and docstrings do not count."""
    names = sorted({name.partition(".")[0] for name in _DECIDING + _SUPPORTING} - {"torch"})
    paths = [x for name in names for x in (*root.glob(f"{name}.py"), *root.glob(f"{name}/*.py"))]
    return syntax.short_hash(" ".join(filter(None, map(syntax.of_file, sorted(paths)))))


# Finding own code.


def own_code(flags: Any = None) -> dict[str, Settings]:
    """Return the own code that a run with these flags uses, or without flags all that there is.

    For example, {"train_search.Supernet": {"name": "Sharpening", "digest": "0c57..."}}.
    """
    unused = _unused_by(flags) if flags else []
    places = {place: x for place, x in _replacements() if not _is_within(place, unused)}
    places |= _registered(flags)
    return {place: described(x) for place, x in sorted(places.items())}


def described(thing: Any) -> Settings:
    """Return the name of a user's function or class, and a hash of its code."""
    return {"name": _name(thing), "digest": syntax.short_hash(_describe(thing, set()))}


def affects_training(own: dict[str, Settings]) -> bool:
    """Tell whether a network that is built or trained without this code would be another."""
    return any(_is_within(place, _NETWORKS + _TRAINING) for place in own)


def _is_within(place: str, prefixes: list[str]) -> bool:
    return any(f"{place}.".startswith(f"{prefix}.") for prefix in prefixes)


def _unused_by(flags: Any) -> list[str]:
    if flags.SCRIPT != "train_search":
        return _SEARCH + _SUPERNET
    unused = [] if flags.uses_supernet else _SUPERNET.copy()
    unused += [] if flags.builds_networks else _NETWORKS
    return unused + ([] if getattr(flags, "finalists", 0) else _TRAINING)


def _replacements() -> Iterator[tuple[str, Any]]:
    """Yield each function, class, method or number that is no longer the one in its file."""
    for module in [*sys.modules.values()]:
        name = _name_in_evnas(vars(module).get("__file__")) if type(module) is ModuleType else None
        if name and _is_within(name, _DECIDING):
            yield from _replaced_in(
                name, module, syntax.definitions_in(Path(module.__file__ or ""))
            )
    yield from _replaced_in("torch.nn.functional", torch.nn.functional, {})
    yield from _replaced_in("torch.nn", torch.nn, {})


def _replaced_in(prefix: str, module: Any, defined: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in [*vars(module).items()]:
        if name == "main" or name.startswith(("_print", "__")):
            continue
        if defined.get(name) is not None:
            is_replaced = value != defined[name]
        else:
            is_replaced = _is_own(value) or (name in defined and _name(value) != name)
        if is_replaced:
            yield f"{prefix}.{name}", value
        elif isinstance(value, type) and (name in defined or module is torch.nn):
            methods = vars(value).items()
            yield from ((f"{prefix}.{name}.{key}", x) for key, x in methods if _is_own(x))


def _registered(flags: Any) -> dict[str, Any]:
    """Return the user's algorithms, operations, spaces and functions that these flags name."""
    settings = vars(flags) if flags else {}
    usual_algorithms = evolution.GeneticAlgorithm, evolution.NSGA2, evolution.RandomSearch
    own = {}
    for name, algorithm in evolution.ALGORITHMS.items():
        is_new = _is_own(algorithm) or algorithm not in usual_algorithms
        if is_new and (not flags or name == settings.get("algo")):
            own[f"evolution.ALGORITHMS.{name}"] = algorithm
    for name, build in operations.OPS.items():
        is_used = not flags or name in words(settings.get("primitives"))
        if _is_own(build) and (is_used or name in settings.get("arch", "")):
            own[f"operations.OPS.{name}"] = build
    for name, space in spaces.SPACES.items():
        is_new = space not in (spaces.DARTS, spaces.NB201)
        if is_new and (not flags or name == settings.get("space")):
            own[f"runtime.spaces.SPACES.{name}"] = space
    for name in "fitness", "objectives", "sampling":
        functions = filter(callable, words(settings.get(name)))
        own |= {f"--{name} {_name(function)}": function for function in functions}
    return own


@functools.cache
def _name_in_evnas(file: str | None) -> str | None:
    """Return a file's module name if it is evnas's. A user's script may lie in the same folder."""
    if not (file and (path := Path(file).absolute()).suffix == ".py"):
        return None
    for folder, prefix in (path.parent, ""), (path.parent.parent, f"{path.parent.name}."):
        name = prefix + path.stem
        if _is_within(name, _DECIDING + _SUPPORTING + _NEUTRAL) and folder.resolve() == _ROOT:
            return name
    return None


def _is_own_module(namespace: dict[str, Any]) -> bool:
    name = str(namespace.get("__name__"))
    is_library = name.partition(".")[0] in _LIBRARIES or name.startswith("namedtuple_")
    return not (is_library or _name_in_evnas(namespace.get("__file__")))


def _is_own(thing: Any) -> bool:
    """Tell whether a function, a class or a callable object comes from the user's program."""
    if isinstance(thing, FunctionType) and _is_own_module(thing.__globals__):
        return True
    if isinstance(thing, type):
        module = sys.modules.get(thing.__module__)
        return not module or _is_own_module(vars(module))
    if inner := _wrapped_by(thing):
        return any(map(_is_own, inner))
    return callable(thing) and _is_own(type(thing))


def _wrapped_by(thing: Any) -> list[Any]:
    """Return what is inside a partial, a bound method, a property or a decorated function."""
    if isinstance(thing, functools.partial | functools.partialmethod):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, property):
        return [thing.fget]
    if inspect.ismethod(thing):
        return [thing.__func__]
    is_function = isinstance(thing, FunctionType | classmethod | staticmethod)
    return [thing.__wrapped__] if is_function and hasattr(thing, "__wrapped__") else []


def _name(thing: Any) -> str:
    if isinstance(thing, int | float):
        return "a number"
    if isinstance(thing, functools.partial):
        return _name(thing.func)
    return getattr(thing, "__name__", type(thing).__name__)


def _describe(thing: Any, seen: set[int], wanted: list[str] | None = None) -> str:
    """Write own code as text, with the other own code and the plain values that it refers to.

    Of a module or an object such as argparse's `args`, only the `wanted` attributes count.
    """
    if thing is None or isinstance(thing, int | float | str):
        return repr(thing)
    if id(thing) in seen:
        return ""
    seen = seen | {id(thing)}
    parts: list[Any] = _wrapped_by(thing)
    text = _name(thing)
    if isinstance(thing, list | tuple):
        parts = [*thing]
    elif isinstance(thing, dict):
        parts = [*thing.items()]
    elif isinstance(thing, FunctionType) and _is_own_module(thing.__globals__):
        text, wanted = syntax.of_function(thing.__code__), syntax.names_in(thing.__code__)
        parts += [thing.__defaults__, thing.__kwdefaults__, *_variables_of(thing)]
    elif isinstance(thing, type) and _is_own(thing):
        attributes = vars(thing).items()
        parts = [(k, x) for k, x in attributes if callable(x) or not k.startswith("__")]
        parts += thing.__bases__
    elif not (parts or isinstance(thing, type | FunctionType)) and hasattr(thing, "__dict__"):
        if isinstance(thing, ModuleType) and not _is_own_module(vars(thing)):
            return text
        is_all_wanted = wanted is None and dataclasses.is_dataclass(thing)
        parts = [x for k, x in vars(thing).items() if is_all_wanted or k in (wanted or [])]
        parts.append(type(thing))
    return f"{text}({' '.join(_describe(part, seen, wanted) for part in parts)})"


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """Yield the values that a function reads from its module, and from the functions around it."""
    yield from map(function.__globals__.get, syntax.names_in(function.__code__))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue


# Resuming.


def require_same_own_code(before: Settings, now: Settings, folder: Path) -> None:
    """Refuse if any own code is missing now. It may have been edited, to mend a fault."""
    for place, code in before.items():
        if code["name"] != now.get(place, {}).get("name"):
            raise DeadEnd(
                f"{folder} ran with your own code as {place} ({code['name']}), and would go on "
                "without it. Resume it from the program that has that code, or add "
                "--without_own_code"
            )


def check_continues(before: Settings | None, now: Settings, folder: Path, may_drop: bool) -> None:
    """Refuse to continue a run without its own code, and say what else has changed."""
    if not before:  # an earlier release began it
        return
    # A function that is given as a setting is checked by its name and its scores instead.
    was, is_now = ({k: x for k, x in y["own"].items() if k[:2] != "--"} for y in (before, now))
    if not may_drop:
        require_same_own_code(was, is_now, folder)
    changed = [place for place in was | is_now if is_now.get(place) != was.get(place)]
    if before["digest"] != now["digest"]:
        changed.append("evnas's files")
    if changed:
        say(f"note: this run continues with other code than it had: {', '.join(changed)}")
