"""Notices a change of a network's code or of anything that its modules hold, at every step."""

import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from backends import edit_detection

# These change in every run, so the fast paths read them each time that they are called.
_CHANGING = {"training", "momentum", "drop_path_prob"}
# An edited module runs as it is written, and may keep any state. Only these matter to a plan.
_STRUCTURE = {*vars(nn.Module()), "edges", "reduction"} - _CHANGING


class Watch:
    """Remembers which objects some modules, their classes and their functions hold.

    A supernet has 5,000 modules. Comparing whole dicts is fastest, but would compare tensors by
    their values. So whatever may hold a tensor is compared entry by entry, by identity.
    """

    def __init__(self, modules: Iterable[nn.Module], functions: Sequence[Any] = ()) -> None:
        """`functions` are further functions or methods, which are watched with all they call."""
        self.modules = list(modules)
        kinds: set[type] = set(map(type, self.modules))
        lookups = [x for thing in (*kinds, *functions) for x in edit_detection.lookups(thing)]
        self.globals = [lookup for lookup in lookups if not lookup.owner]
        self.functions = list({x.function for x in lookups if hasattr(x.function, "__code__")})
        self.dicts: list[dict[str, Any]] = []  # of the modules that have only plain settings
        self.containers: list[Any] = []  # live views of other dicts' values, and lists
        self.is_watched: list[bool] = []  # for each of their entries
        self.empty: list[Any] = []  # most are the dicts of hooks
        kinds |= {type(x.__self__) for x in functions if inspect.ismethod(x)}
        for base in {base for kind in kinds for base in kind.__mro__[:-1]}:
            self._add(vars(base).values())
        for module in self.modules:
            self._add_module(module)
        self.copies = [held.copy() for held in self.dicts]
        self.sizes, self.objects = list(map(len, self.containers)), list(self._objects())

    def _add(self, container: Any, is_watched: list[bool] | None = None) -> None:
        self.containers.append(container)
        self.is_watched += is_watched or [True] * len(container)

    def _add_module(self, module: nn.Module) -> None:
        held, is_intact = vars(module), edit_detection.is_intact(module)
        names = held.keys() - _CHANGING if is_intact else _STRUCTURE
        may_hold_tensor = "drop_path_prob" in held or Tensor in map(type, held.values())
        if is_intact and not may_hold_tensor:
            self.dicts.append(held)
        else:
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
        if not all(map(operator.is_, self._objects(), self.objects)):
            return True
        try:
            return self.dicts != self.copies and self._differ_beyond_the_changing()
        except (RuntimeError, ValueError):  # a setting has become a tensor or an array
            return True

    def _differ_beyond_the_changing(self) -> bool:
        for held, copy in zip(self.dicts, self.copies, strict=True):
            copy["training"] = held["training"]
            if "momentum" in copy:
                copy["momentum"] = held["momentum"]
        return self.dicts != self.copies
