"""Notices a change of a network's code or of anything that its modules hold, at every step."""

import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from backends import edit_detection

# These change in every run, so the fast paths read them each time that they are called.
_CHANGING = {"training", "momentum", "drop_path_prob"}
# An edited module runs as it is written, and may keep any state. Only these matter to a plan.
_STRUCTURE = {*vars(nn.Module()), "edges", "reduction"} - _CHANGING


class Watch:
    """Remembers which objects some modules, their classes and their functions hold."""

    def __init__(self, modules: Iterable[nn.Module], functions: Sequence[Any] = ()) -> None:
        """`functions` are further functions or methods, which are watched with all they call."""
        self.modules = list(modules)
        kinds: set[type] = set(map(type, self.modules))
        lookups = [x for thing in (*kinds, *functions) for x in edit_detection.lookups(thing)]
        self.globals = [lookup for lookup in lookups if not lookup.owner]
        self.functions = list({x.function for x in lookups if hasattr(x.function, "__code__")})
        self.containers: list[Any] = []  # live views of dicts' values, and lists
        self.is_watched: list[bool] = []  # for each of their entries
        self.empty: list[Any] = []  # most are the dicts of hooks
        kinds |= {type(x.__self__) for x in functions if inspect.ismethod(x)}
        for base in {base for kind in kinds for base in kind.__mro__[:-1]}:
            self._add(vars(base).values())
        for module in self.modules:
            self._add_module(module)
        self.sizes, self.before = list(map(len, self.containers)), list(self._objects())

    def _add(self, container: Any, is_watched: list[bool] | None = None) -> None:
        self.containers.append(container)
        self.is_watched += is_watched or [True] * len(container)

    def _add_module(self, module: nn.Module) -> None:
        held = vars(module)
        names = held.keys() - _CHANGING if edit_detection.is_intact(module) else _STRUCTURE
        self._add(held.values(), [name in names for name in held])
        for value in (x for name, x in held.items() if name in names):
            if isinstance(value, dict | list) and not value:
                self.empty.append(value)
            elif isinstance(value, dict | list):
                self._add(value.values() if isinstance(value, dict) else value)

    def _objects(self) -> Iterator[Any]:
        entries = itertools.chain.from_iterable(self.containers)
        return itertools.chain(
            itertools.compress(entries, self.is_watched),
            map(type, self.modules),
            (lookup.namespace.get(lookup.name) for lookup in self.globals),
            (function.__code__ for function in self.functions),  # which a notebook's reload swaps
        )

    def has_changed(self) -> bool:
        if any(self.empty) or list(map(len, self.containers)) != self.sizes:
            return True
        return not all(map(operator.is_, self._objects(), self.before))
