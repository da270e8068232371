"""Settings: each is declared once, as a dataclass field, and is both a flag and a keyword."""

import argparse
import dataclasses
import difflib
import math
import os
import typing
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch

import parallel
import utils
from utils import UserError

_OWN_FOLDER_FIRST = ("mnist", "fashionmnist", "svhn")  # a folder of such a name is the user's
NAMED_SETS = ("cifar10", "cifar100", "imagenet16-120", "shapes", *_OWN_FOLDER_FIRST)
IN_MEMORY = "<Dataset object>"


_KINDS: dict[Any, tuple[Any, str]] = {
    int: (int, "a whole number"),
    float: (int | float, "a number"),
    bool: (int, "true or false"),
    str: (str, "text"),
}
# Limits far above real use, so that a slip of the finger is refused at once.
_WIDTH, _LAYERS, _NUM_CELLS = (
    {"low": 2, "high": 4096},
    {"low": 3, "high": 200},
    {"low": 1, "high": 100},
)


def flag(default: Any, help: str, **rules: Any) -> Any:
    """A setting. Its rules:

    choices, low, high, above   the values it may have
    alias, many, path           a second name; it takes several words; a leading ~ is the home
    free                        a resumed run may change it
    absent                      its value in a run from before it existed
    """
    metadata = {"help": help, **rules}
    return dataclasses.field(default=default, metadata=metadata, kw_only="absent" in rules)


def _kind(field: dataclasses.Field[Any]) -> Any:
    return (*typing.get_args(field.type), field.type)[0]


def _plain(field: dataclasses.Field[Any], value: Any) -> Any:
    """A value as JSON holds it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and "path" in field.metadata:
        return os.path.expanduser(value)
    if isinstance(value, float) and _kind(field) is int and value.is_integer():
        return int(value)
    return value


def _is_function(value: Any) -> bool:
    """A user's function, or what a run's files hold in its place: its name, and ()."""
    return callable(value) or (isinstance(value, str) and value.endswith("()"))


def _broken_rule(field: dataclasses.Field[Any], value: Any) -> str | None:
    rules, (kind, kind_name) = field.metadata, _KINDS.get(_kind(field), (object, ""))
    if not isinstance(value, kind):
        return kind_name
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if "choices" in rules and value not in rules["choices"] and not _is_function(value):
        return f"in {rules['choices']}"
    if "low" in rules and value < rules["low"]:
        return f"at least {rules['low']}"
    if "high" in rules and value > rules["high"]:
        return f"at most {rules['high']}"
    if "above" in rules and value <= rules["above"]:
        return f"above {rules['above']}"
    return None


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=layout, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


@dataclass
class Flags:
    # (conditions, defaults): where the conditions hold, these defaults replace earlier ones.
    OVERRIDES: ClassVar[list[tuple[dict[str, Any], dict[str, Any]]]] = []

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _plain(field, getattr(self, field.name))
            setattr(self, field.name, value)
            if value is not None and (rule := _broken_rule(field, value)):
                raise UserError(f"--{field.name} must be {rule}, not {value!r}")

    @classmethod
    def free(cls) -> set[str]:
        """The settings that a resumed run may change."""
        return {field.name for field in dataclasses.fields(cls) if "free" in field.metadata}

    @classmethod
    def _defaults(cls, field: dataclasses.Field[Any]) -> list[str]:
        """A setting's default and its overrides, for --help."""
        unset = field.default is None or field.default is False
        return ([] if unset else [str(field.default)]) + [
            f"{values[field.name]} for {' '.join(map(str, conditions.values()))}"
            for conditions, values in cls.OVERRIDES
            if field.name in values
        ]

    @classmethod
    def parser(cls, description: str | None) -> Parser:
        parser = Parser(description)
        parser.argument_default = argparse.SUPPRESS
        for field in dataclasses.fields(cls):
            rules, kind, defaults = field.metadata, _kind(field), cls._defaults(field)
            names = [f"--{name}" for name in (field.name, rules.get("alias")) if name]
            help = rules["help"]
            if defaults:
                help += f" (default: {'; '.join(defaults)})"
            if kind is bool:
                parser.add_argument(*names, help=help, action="store_true")
                if defaults:  # it can be on without being asked for
                    parser.add_argument(f"--no_{field.name}", dest=field.name, action="store_false")
            else:
                options: dict[str, Any] = {"type": kind if kind in (int, float) else str}
                options["nargs"] = "+" if "many" in rules else None
                parser.add_argument(*names, help=help, choices=rules.get("choices"), **options)
        return parser

    @classmethod
    def parse(cls, description: str | None, argv: Sequence[str] | None) -> dict[str, Any]:
        """The flags that were given, and only those."""
        return vars(cls.parser(description).parse_args(argv))

    @classmethod
    def resolve(cls, given: dict[str, Any], **facts: Any) -> Self:
        """Complete the given settings with defaults. Overrides may depend on `facts` too."""
        values = {field.name: field.default for field in dataclasses.fields(cls)}
        if unknown := sorted(given.keys() - values.keys()):
            near = difflib.get_close_matches(unknown[0], values, 1)
            hint = f"; is it {near[0]}?" if near else ""
            raise UserError(f"there is no setting {unknown[0]}{hint}")
        for conditions, defaults in cls.OVERRIDES:
            known = values | given | facts
            if all(known.get(name) == value for name, value in conditions.items()):
                values |= defaults
        return cls(**values | given)


@dataclass
class DataFlags(Flags):
    """Which images, and on which device."""

    dataset: Any = flag("cifar10", f"{', '.join(NAMED_SETS)}, a folder of images or an .npz file")
    data: str = flag("data", "where named data sets are kept", free=True)
    max_images: int | None = flag(None, "use a class-balanced subset of each split", low=2)
    image_size: int | None = flag(None, "resize the images' shorter side to this", low=8, high=4096)
    legacy: str = flag(
        "none",
        "draw the splits, or also read the files, as evnas 0.1 did; its runs imply this",
        choices=("none", "split", "all"),
        absent="all",
    )
    eval_batch_size: int | None = flag(
        None, "images a batch outside training (default: to suit the device)", low=1, free=True
    )
    gpu: int | None = flag(None, "the GPU to use", low=0, free=True)
    device: str | None = flag(None, "cpu, cuda, cuda:N or mps (default: the best here)", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        # Absolute paths, so that a run resumes from any directory.
        self.data = str(Path(self.data).expanduser().resolve())
        if isinstance(name := self.dataset, str):
            own = name in _OWN_FOLDER_FIRST and os.path.exists(name)
            if own or name not in (*NAMED_SETS, IN_MEMORY):
                self.dataset = str(Path(name).expanduser().resolve())


@dataclass
class RunFlags(DataFlags):
    """What all scripts that train have in common. Each gives its own recipe as the defaults."""

    no_flip: bool = flag(False, "never mirror images, as digits and text require")
    no_crop: bool = flag(False, "never shift images: their rows have a meaning", absent=False)
    cutout: bool = flag(False, "blank a random square of each training image")
    cutout_length: int | None = flag(None, "its side (default: half the image's)", low=0)
    batch_size: int = flag(64, "images a training step, over all processes", low=2)
    accumulate: int = flag(
        1, "compute each step in this many parts, to save memory", low=1, free=True
    )
    learning_rate: float = flag(0.025, "the initial rate", above=0)
    momentum: float = flag(0.9, "SGD's momentum", low=0, high=1)
    nesterov: bool = flag(False, "Nesterov momentum")
    weight_decay: float = flag(3e-4, "on every parameter", low=0)
    grad_clip: float = flag(5.0, "the gradient's largest norm; 0 for no limit", low=0)
    no_amp: bool = flag(False, "no mixed precision: --precision float32", free=True)
    precision: str = flag(
        "auto",
        "auto is mixed precision on CUDA and float32 elsewhere; many CPUs are slow in the others",
        choices=("auto", "float32", "bfloat16", "float16"),
        free=True,
    )
    backend: str = flag(
        "auto",
        "plain runs the modules as they are written",
        choices=("auto", "plain"),
        free=True,
        absent="auto",
    )
    seed: int = flag(0, "seeds the weights, batches and breeding", low=0)
    save: str | None = flag(
        None, "the run's folder (default: a new one under runs/)", free=True, path=True
    )
    resume: str | None = flag(
        None,
        "continue the run in this folder; with the same --save, start it if need be",
        free=True,
        path=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_amp:
            self.precision = "float32"
        if isinstance(self.dataset, str) and self.dataset in ("mnist", "svhn"):
            self.no_flip = True

    def stored(self) -> dict[str, Any]:
        """The settings as plain data."""
        dataset = self.dataset if isinstance(self.dataset, str) else IN_MEMORY
        return vars(self) | {"dataset": dataset}

    @classmethod
    def _continues(cls, given: dict[str, Any]) -> bool:
        """With one folder as --save and --resume, a job that is started again finds its run."""
        if not given.get("resume"):
            return False
        folder = _folder(given["resume"])
        may_start = given.get("save") and _folder(given["save"]).resolve() == folder.resolve()
        return not may_start or (folder / "config.json").exists()

    @classmethod
    def resumed(cls, script: str, given: dict[str, Any]) -> Self:
        """The settings of the run in given['resume']. The other given ones must agree with them."""
        folder = _folder(given["resume"])
        if given.get("save") and _folder(given["save"]).resolve() != folder.resolve():
            raise UserError(f"--save contradicts --resume: the run continues in {folder}")
        before = cls._recorded(script, folder)
        # A run goes on with the kind of device it had. Under torchrun each process picks its own.
        if parallel.world_size() > 1:
            before["device"] = (before["device"] or "").partition(":")[0] or None
        before |= {"gpu": None, "device": None if "gpu" in given else before["device"]}
        if "precision" in given:
            before["no_amp"] = False
        settings = cls.resolve(before | given)
        for name, now in settings.stored().items():
            was = before[name]
            if name in ("epochs", "generations") and now < was:
                raise UserError(f"--{name} {now} contradicts {folder}, which has {was} already")
            if name in given.keys() & cls._fixed() and was != now:
                raise UserError(f"--{name} {now} contradicts {folder}, which has {was}")
        return settings

    @classmethod
    def _recorded(cls, script: str, folder: Path) -> dict[str, Any]:
        config = utils.read_json(path) if (path := folder / "config.json").is_file() else None
        if not isinstance(config, dict) or "script" not in config:
            raise UserError(f"--resume {folder} holds no run: it has no config.json of evnas")
        utils.check_format(config, path)
        if config["script"] != script:
            other = utils.command(str(config["script"]), "--resume", folder)
            raise UserError(f"{folder} holds another script's run; use: {other}")
        settings = {}
        for field in dataclasses.fields(cls):
            name, rules = field.name, field.metadata
            if name not in config and "absent" not in rules and "free" not in rules:
                raise UserError(f"{path} has been edited: it lacks {name}")
            settings[name] = value = config.get(name, rules.get("absent", field.default))
            if value is None and _kind(field) is field.type and field.type in (int, float, str):
                raise UserError(f"{path} has been edited: its {name} is empty")
            if field.type is Any and not isinstance(value, str | list | None):
                raise UserError(f"{path} has been edited: {name} must be text, not {value!r}")
            if value is not None and (rule := _broken_rule(field, _plain(field, value))):
                raise UserError(f"{path} has been edited: {name} must be {rule}, not {value!r}")
        return settings

    @classmethod
    def _fixed(cls) -> set[str]:
        """The settings that a run keeps to its end."""
        return {field.name for field in dataclasses.fields(cls)} - cls.free() - utils._AMENDABLE

    def _open(
        self, folder: utils.RunFolder, device: torch.device, data: str
    ) -> AbstractContextManager[Any]:
        """folder.open, for these settings."""
        stored = self.stored()
        from_python = stored["dataset"] == IN_MEMORY or stored != vars(self)
        return folder.open(stored, device, data, self._fixed(), from_python)


def _folder(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))
