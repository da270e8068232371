"""Settings: each is declared once, as a dataclass field, and is both a flag and a keyword."""

import argparse
import dataclasses
import difflib
import math
import os
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from runtime.batches import MIRRORS
from utils import UserError

_OWN_FOLDER_FIRST = ("mnist", "fashionmnist", "svhn")  # a folder of such a name is the user's
NAMED_SETS = ("cifar10", "cifar100", "imagenet16-120", "shapes", *_OWN_FOLDER_FIRST)
_PRECISIONS = ("auto", "float32", "bfloat16", "float16")
IN_MEMORY = "<Dataset object>"
Settings = dict[str, Any]  # some of them, by name
_KINDS: dict[Any, tuple[Any, str]] = {int: (int, "a whole number"), bool: (int, "true or false")}
_KINDS |= {float: (int | float, "a number"), str: (str, "text")}
# Limits far above real use, so that a slip of the finger is refused at once.
WIDTH, LAYERS = {"low": 2, "high": 4096}, {"low": 3, "high": 200}
NUM_CELLS = {"low": 1, "high": 100}
# The order of --help. Each script shows those of these flags that it has, and then any others.
_GROUPS = {
    "the run": "algo space preset arch weights dataset predict seed gpu save resume",
    "the search": """generations pop_size fitness objectives race table primitives nodes start_from
        minutes max_queries max_params max_madds final_channels final_layers final_num_cells""",
    "the network": "init_channels layers num_cells skeleton stem head views in_channels auxiliary",
    "the images": """data groups splits_of max_images image_size resize flatten train_portion
        mirror no_flip no_crop cutout cutout_length crop_padding balance_classes""",
    "training": """epochs batch_size learning_rate learning_rate_min lr_scheduler warmup_epochs keep
        momentum nesterov weight_decay grad_clip label_smooth auxiliary_weight drop_path_prob
        orthogonal""",
    "finalists, which are trained alone": "finalists finalist_steps finalist_madds final_network",
    "the papers' details": "tsize mutate_rate no_crossover knn decode decode_k stale_survivors bn",
    "output": "json onnx latency picture",
    "speed and memory": "device accumulate eval_batch_size no_amp precision backend workers draft",
}


def flag(default: Any, help: str, **rules: Any) -> Any:
    """A setting. Its rules:

    choices, low, high, above   the values it may have
    alias, many, path           a second name; it takes several words; a leading ~ is the home
    free                        a resumed run may change it
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def words(value: Any) -> list[Any]:
    """Names, in a list or in text with spaces or commas between them; and functions."""
    items = [value] if isinstance(value, str) or callable(value) else value
    lists = ([item] if callable(item) else str(item).replace(",", " ").split() for item in items)
    return list(dict.fromkeys(word for words in lists for word in words))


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


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, usage: str | None = None) -> None:
        super().__init__(None, usage, description, allow_abbrev=False)
        self.formatter_class = argparse.RawDescriptionHelpFormatter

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
            if rule := self._broken_rule(field, value):
                raise UserError(f"--{field.name} must be {rule}, not {value!r}")

    @staticmethod
    def _broken_rule(field: dataclasses.Field[Any], value: Any) -> str | None:
        rules, (kind, kind_name) = field.metadata, _KINDS.get(_kind(field), (object, ""))
        if value is None:
            return kind_name if field.type in (int, float) else None
        if "many" in rules and not isinstance(value, Iterable) and not callable(value):
            return "text or a list"
        if not isinstance(value, kind):
            return kind_name
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if "choices" in rules and value not in rules["choices"]:
            return f"in {rules['choices']}"
        if "low" in rules and value < rules["low"]:
            return f"at least {rules['low']}"
        if "high" in rules and value > rules["high"]:
            return f"at most {rules['high']}"
        return f"above {rules['above']}" if "above" in rules and value <= rules["above"] else None

    @classmethod
    def free(cls) -> set[str]:
        """The settings that a resumed run may change."""
        return {field.name for field in dataclasses.fields(cls) if "free" in field.metadata}

    @classmethod
    def parse(cls, description: str | None, argv: Sequence[str] | None) -> Settings:
        """The flags that were given, and only those."""
        parser = Parser(description, "%(prog)s [flags]")
        parser.argument_default = argparse.SUPPRESS
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for title, names in _GROUPS.items():
            group = parser.add_argument_group(title)
            for name in filter(fields.__contains__, names.split()):
                cls._add_flag(group, fields.pop(name))
        for field in fields.values():
            cls._add_flag(parser, field)
        return vars(parser.parse_args(argv))

    @classmethod
    def _add_flag(cls, group: Any, field: dataclasses.Field[Any]) -> None:
        name, rules, kind = field.name, field.metadata, _kind(field)
        names = [f"--{word}" for word in (name, rules.get("alias")) if word]
        defaults = [] if field.default is None or field.default is False else [str(field.default)]
        for conditions, values in (one for one in cls.OVERRIDES if name in one[1]):
            defaults.append(f"{values[name]} for {' '.join(filter(None, conditions.values()))}")
        help = f"{rules['help']} (default: {'; '.join(defaults)})" if defaults else rules["help"]
        if kind is not bool:
            options = {"type": kind if kind in (int, float) else str}
            options["choices"] = rules.get("choices")
            options["metavar"] = {int: "N", float: "X"}.get(kind)
            group.add_argument(*names, help=help, nargs="+" if "many" in rules else None, **options)
            return
        group.add_argument(*names, help=help, action="store_true")
        if defaults:  # it can be on without being asked for
            group.add_argument(f"--no_{name}", dest=name, help="turn it off", action="store_false")

    @classmethod
    def resolve(cls, given: dict[str, Any], **facts: Any) -> Self:
        """Complete the given settings with defaults. Overrides may depend on `facts` too."""
        values = {field.name: field.default for field in dataclasses.fields(cls)}
        if unknown := sorted(given.keys() - values.keys()):
            near = difflib.get_close_matches(unknown[0], values, 1)
            hint = f"; is it {near[0]}?" if near else ""
            raise UserError(f"there is no setting {unknown[0]}{hint}")
        texts = [field.name for field in dataclasses.fields(cls) if field.type is str]
        given = {name: x for name, x in given.items() if x is not None or name not in texts}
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
    eval_batch_size: int | None = flag(None, "in tests (default: by the device)", low=1, free=True)
    gpu: int | None = flag(None, "the GPU to use", low=0, free=True)
    device: str | None = flag(None, "cpu, cuda, cuda:N or mps (default: the best here)", free=True)
    groups: str | None = flag(None, "patients, say: subfolder, a column, an array, a regex or none")
    resize: str | None = flag(None, "images of another aspect ratio", choices=("stretch", "crop"))
    flatten: bool = flag(False, "read a file's first page, in 8 bits of colour and laid on white")

    def __post_init__(self) -> None:
        super().__post_init__()
        # Absolute paths, so that a run resumes from any directory.
        self.data = str(Path(self.data).expanduser().resolve())
        if isinstance(name := self.dataset, str):
            own = name in _OWN_FOLDER_FIRST and os.path.exists(name)
            if own or name not in (*NAMED_SETS, IN_MEMORY):
                self.dataset = str(Path(name).expanduser().resolve())
        elif name is not None and not (hasattr(name, "__getitem__") and hasattr(name, "__len__")):
            raise UserError(f"dataset must be a name, a path or a sized Dataset, not {name!r}")

    @property
    def named_set(self) -> bool:
        return isinstance(self.dataset, str) and self.dataset in NAMED_SETS


@dataclass
class RunFlags(DataFlags):
    """What all scripts that train have in common. Each gives its own recipe as the defaults."""

    splits_of: str | None = flag(None, "keep the splits of this run", free=True, path=True)
    mirror: Any = flag(None, f"any of {', '.join(MIRRORS)} (default: what is safe)", many=True)
    no_flip: bool = flag(False, "never mirror images")
    cutout: bool = flag(False, "blank a random square of each training image")
    cutout_length: int | None = flag(None, "its side (default: half the image's)", low=0)
    batch_size: int = flag(64, "images a training step, over all processes", low=2)
    accumulate: int = flag(1, "save memory: compute a step in this many parts", low=1, free=True)
    learning_rate: float = flag(0.025, "the initial learning rate", above=0)
    momentum: float = flag(0.9, "SGD's momentum", low=0, high=1)
    nesterov: bool = flag(False, "Nesterov momentum")
    weight_decay: float = flag(3e-4, "on every parameter", low=0)
    grad_clip: float = flag(5.0, "the gradient's largest norm; 0 for no limit", low=0)
    no_amp: bool = flag(False, "no mixed precision: --precision float32", free=True)
    precision: str = flag("auto", "auto is mixed on CUDA only", choices=_PRECISIONS, free=True)
    seed: int = flag(0, "seeds the weights, batches and breeding", low=0)
    save: str | None = flag(None, "the run's folder (default: new, in runs/)", free=True, path=True)
    resume: str | None = flag(
        None, "continue this folder's run or, with the same --save, start it", free=True, path=True
    )
    no_crop: bool = flag(False, "never shift images, for when their rows have a meaning")
    crop_padding: str = flag("black", "what a shift uncovers", choices=("black", "edge"))
    orthogonal: bool = flag(False, "train the convolutions by Muon, which learns in fewer steps")
    backend: str = flag("auto", "plain takes no fast path", choices=("auto", "plain"), free=True)

    def __post_init__(self) -> None:
        self.grad_clip = 0.0 if self.grad_clip is None else self.grad_clip
        super().__post_init__()
        if self.dataset is None:
            raise UserError("dataset must be a name, a path or a Dataset, not None")
        if self.no_amp:
            self.precision = "float32"
        if isinstance(self.dataset, str) and self.dataset in ("mnist", "svhn"):
            self.no_flip = not self.mirror
        self.mirror = self.mirror and words(self.mirror)
        if self.mirror and (self.no_flip or not MIRRORS.keys() >= {*self.mirror}):
            raise UserError(f"--mirror takes {', '.join(MIRRORS)}, and cannot go with --no_flip")

    def mirrors(self, shape: tuple[int, ...], chosen: list[str] | None = None) -> list[str]:
        """Those that were asked for, or else the chosen, or else the papers'."""
        if "diagonal" in (self.mirror or []) and shape[1] != shape[2]:
            raise UserError("--mirror diagonal needs square images")
        return [] if self.no_flip else self.mirror or (["left-right"] if chosen is None else chosen)

    def stored(self) -> dict[str, Any]:
        """The settings as plain data. A user's function is its name, and ()."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            name = getattr(value, "__name__", type(value).__name__)
            return f"{name}()" if callable(value) else value

        dataset = self.dataset if isinstance(self.dataset, str) else IN_MEMORY
        return {name: plain(x) for name, x in vars(self).items()} | {"dataset": dataset}
