"""How a setting is declared: as a dataclass field, which is both a flag and a Python keyword.

@dataclass
class MyFlags(Flags):
    epochs: int = flag(10, "the number of passes over the training images", TRAINING, low=1)
"""

import argparse
import dataclasses
import difflib
import functools
import math
import os
import typing
from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

import utils
from runtime import extensions, presets
from runtime.presets import Settings, words
from utils import UserError

# The sections of --help.
RUN = "the run"
SEARCH = "the search"
NETWORK = "the network"
IMAGES = "the images"
TRAINING = "training"
DETAILS = "details of the papers' algorithms"
SUPERNET = "other ways to train and to score a supernet"
LIMITS = "the network to be trained, and limits on its size"
FINALISTS = "finalists: candidates that are trained on their own"
OUTPUT = "output"
SPEED = "speed and memory"
_SECTIONS = (
    RUN,
    SEARCH,
    NETWORK,
    IMAGES,
    TRAINING,
    DETAILS,
    SUPERNET,
    LIMITS,
    FINALISTS,
    OUTPUT,
    SPEED,
)

# For a field's type: the Python types that it accepts, and how a message names them.
_TYPES: dict[Any, tuple[Any, str]] = {
    int: (int, "a whole number"),
    float: (int | float, "a number"),
    bool: (int, "true or false"),
    str: (str, "text"),
}


def flag(default: Any, help: str, section: str = RUN, **rules: Any) -> Any:
    """Declare a setting. These rules may follow its section of --help:

    choices, low, high, above   the values that it may have
    alias       a second name for the flag
    metavar     what --help shows in the place of its value
    many        it takes several words
    path        it names a file, so a leading ~ is the home folder
    describes   "network", "recipe", "images" or "reading", or a tuple of them. A run that starts
                from an earlier one inherits these kinds of flags: see loading/parent_run.py.
    on_resume   "free": a resumed run may change it for that time.
                "amend": a resumed run may change it, and config.json then has the new value.
    """
    return dataclasses.field(default=default, metadata={"help": help, "section": section, **rules})


def like(owner: Any, name: str, default: Any, help: str | None = None) -> Any:
    """Declare a flag of the class `owner` again, with the same rules and another default."""
    rules = owner.__dataclass_fields__[name].metadata
    return dataclasses.field(default=default, metadata={**rules, "help": help or rules["help"]})


class Parser(argparse.ArgumentParser):
    """Raises a UserError where argparse would print its usage and exit."""

    def __init__(self, description: str | None, usage: str | None = None) -> None:
        super().__init__(None, usage, description, allow_abbrev=False)
        self.formatter_class = argparse.RawDescriptionHelpFormatter

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


@dataclass
class Flags:
    SCRIPT: ClassVar[str] = ""  # the script that takes these flags, if extensions add to them
    PRESETS: ClassVar[Sequence[presets.Row]] = ()

    def __post_init__(self) -> None:
        for name, field in self.fields().items():
            setattr(self, name, _checked(field, getattr(self, name)))

    @classmethod
    def fields(cls) -> dict[str, Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls)}

    @classmethod
    def with_extensions(cls) -> type[Self]:
        """Return a subclass that also has the flags that the extensions declare."""
        core: Any = cls
        return _combined(core, *extensions.flag_classes(cls.SCRIPT)) if cls.SCRIPT else cls

    @classmethod
    def describing(cls, subject: str) -> list[str]:
        """Return the names of the flags that describe this subject, such as "network"."""
        fields = cls.fields().items()
        return [name for name, x in fields if subject in words(x.metadata.get("describes", ()))]

    @classmethod
    def on_resume(cls, rule: str) -> set[str]:
        """Return the names of the flags that are "free" on resuming, or that one may "amend"."""
        return {name for name, x in cls.fields().items() if x.metadata.get("on_resume") == rule}

    @classmethod
    def parse(cls, description: str | None, argv: Sequence[str] | None) -> Settings:
        """Return the flags that are on a command line, without any defaults."""
        argv = utils.command_line(argv)
        named = {word[2:].partition("=")[0] for word in argv if word.startswith("--")}
        known = {*cls.fields(), *(f"no_{name}" for name in cls.fields())}
        if named <= known and "-h" not in argv:
            return vars(cls._parser(description).parse_args(argv))
        _need_extensions(dict.fromkeys(named - known, True))
        return vars(cls.with_extensions()._parser(description).parse_args(argv))

    @classmethod
    def _parser(cls, description: str | None) -> Parser:
        parser = Parser(description, "%(prog)s [flags]")
        parser.argument_default = argparse.SUPPRESS
        parser.epilog = presets.as_text(cls.PRESETS)
        sections = {title: parser.add_argument_group(title) for title in _SECTIONS}
        preset_names = {name for row in cls.PRESETS for name in row.values}
        for name, field in cls.fields().items():
            section = sections.get(field.metadata.get("section", RUN), parser)
            _add_argument(section, field, has_other_defaults=name in preset_names)
        return parser

    @classmethod
    def resolve(cls, given: Settings) -> Self:
        """Complete the given settings with the defaults and the presets."""
        defaults = {name: field.default for name, field in cls.fields().items()}
        needs_extensions = _need_extensions(defaults | given)
        kind = cls.with_extensions() if needs_extensions or given.keys() - defaults.keys() else cls
        fields = kind.fields()
        if unknown := sorted(given.keys() - fields.keys()):
            near = difflib.get_close_matches(unknown[0], fields, 1)
            hint = f"; is it {near[0]}?" if near else ""
            raise UserError(f"there is no setting {unknown[0]}{hint}")
        defaults = {name: field.default for name, field in fields.items()}
        stated = {name: _checked(fields[name], x) for name, x in given.items() if x is not None}
        stated = kind.inherited(stated) | stated
        of_presets = presets.applying(kind.PRESETS, defaults, stated)
        # From Python, None asks for the preset's value, or for the default of a flag that is text.
        nones = {name: None for name in given.keys() - stated if fields[name].type is not str}
        return kind(**defaults | nones | of_presets | stated)

    @classmethod
    def inherited(cls, given: Settings) -> Settings:
        """Return the settings that follow from a file or a run that the `given` ones name."""
        return {}

    @classmethod
    def amended(cls, stored: Settings, given: Settings) -> Settings:
        """Return the settings of a resumed run, from its stored ones and those given now."""
        return stored | given

    def unused(self) -> dict[str, str]:
        """Return the flags that have no effect under these settings, each with the reason."""
        return {}

    def refuse_unused(self, given: Settings, reasons: dict[str, str] | None = None) -> None:
        for name, reason in (reasons or self.unused()).items():
            is_left_off = given.get(name) is False and self.fields()[name].default is False
            if given.get(name) is not None and not is_left_off:
                raise UserError(f"--{name} would have no effect, because {reason}: leave it out")


@functools.cache
def _combined(core: type, *additions: type) -> Any:
    missing = [addition for addition in additions if not issubclass(core, addition)]
    return dataclass(type(core.__name__, (*missing, core), {})) if missing else core


def _need_extensions(settings: Settings) -> bool:
    """Tell whether these settings need any extension, and refuse them if it is not here."""
    needed = extensions.needed_by(settings)
    for extension, purpose in needed.items():
        extensions.need(extension, purpose)
    return bool(needed)


def _type_of(field: Field[Any]) -> Any:
    """Return `int` for a field of the type `int` or `int | None`, and so on."""
    alternatives = typing.get_args(field.type)
    return alternatives[0] if alternatives else field.type


def _checked(field: Field[Any], value: Any) -> Any:
    """Return a value in the form that JSON can hold, or refuse it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and "path" in field.metadata:
        value = os.path.expanduser(value)
    if isinstance(value, float) and _type_of(field) is int and value.is_integer():
        value = int(value)
    if rule := _broken_rule(field, value):
        raise UserError(f"--{field.name} must be {rule}, not {value!r}")
    return value


def _broken_rule(field: Field[Any], value: Any) -> str | None:
    rules = field.metadata
    accepted, type_name = _TYPES.get(_type_of(field), (object, ""))
    if value is None:
        return type_name if field.type in (int, float) else None
    if "many" in rules and not isinstance(value, Iterable) and not callable(value):
        return "text or a list"
    if not isinstance(value, accepted):
        return type_name
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if "choices" in rules and value not in rules["choices"]:
        return f"one of {', '.join(rules['choices'])}"
    if "low" in rules and value < rules["low"]:
        return f"at least {rules['low']}"
    if "high" in rules and value > rules["high"]:
        return f"at most {rules['high']}"
    if "above" in rules and value <= rules["above"]:
        return f"above {rules['above']}"
    return None


def _add_argument(section: Any, field: Field[Any], has_other_defaults: bool) -> None:
    name, rules, kind = field.name, field.metadata, _type_of(field)
    names = [f"--{word}" for word in (name, rules.get("alias")) if word]
    help = rules.get("help", "")
    if field.default is not None and (field.default is not False or has_other_defaults):
        shown = ("on" if field.default else "off") if kind is bool else field.default
        exceptions = "; the last section lists exceptions" if has_other_defaults else ""
        help += f" (default: {shown}{exceptions})"
    if kind is bool:
        section.add_argument(*names, help=help, action="store_true")
        if field.default or has_other_defaults:  # it can be on without being asked for
            off = f"turn --{name} off"
            section.add_argument(f"--no_{name}", dest=name, help=off, action="store_false")
        return
    section.add_argument(
        *names,
        help=help,
        type=kind if kind in (int, float) else str,
        nargs="+" if "many" in rules else None,
        choices=rules.get("choices"),
        metavar=rules.get("metavar") or {int: "N", float: "X"}.get(kind),
    )
