"""Settings: each is declared once, as a dataclass field, and is both a flag and a keyword."""

import argparse
import dataclasses
import difflib
import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import parallel
import utils
from utils import UserError

NAMED_SETS = ("cifar10", "cifar100", "imagenet16-120", "shapes")
IN_MEMORY = "<Dataset object>"


def flag(default: Any, help: str, **rules: Any) -> Any:
    """Rules: choices, low, high, above, alias, many, free (a resumed run may change it), and
    absent (its value in a run from before the setting existed, if not the default).
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})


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
            value, rules = getattr(self, field.name), field.metadata
            if value is None:
                continue
            if isinstance(value, Path):
                setattr(self, field.name, str(value))
            for broken, rule in (
                (isinstance(value, float) and not math.isfinite(value), "a finite number"),
                (
                    "choices" in rules and value not in rules["choices"],
                    f"in {rules.get('choices')}",
                ),
                ("low" in rules and value < rules["low"], f"at least {rules.get('low')}"),
                ("high" in rules and value > rules["high"], f"at most {rules.get('high')}"),
                ("above" in rules and value <= rules["above"], f"above {rules.get('above')}"),
            ):
                if broken:
                    raise UserError(f"--{field.name} must be {rule}, not {value}")

    @classmethod
    def free(cls) -> set[str]:
        """The settings that a resumed run may change."""
        return {field.name for field in dataclasses.fields(cls) if "free" in field.metadata}

    @classmethod
    def parser(cls, description: str | None) -> Parser:
        parser = Parser(description)
        parser.argument_default = argparse.SUPPRESS
        for field in dataclasses.fields(cls):
            rules, kind = field.metadata, (*typing.get_args(field.type), field.type)[0]
            options: dict[str, Any] = {"type": kind if kind in (int, float) else str}
            options |= {"choices": rules.get("choices"), "nargs": "+" if "many" in rules else None}
            defaults = (
                [] if field.default in (None, "") or field.default is False else [field.default]
            )
            defaults += [
                f"{values[field.name]} for {' '.join(map(str, conditions.values()))}"
                for conditions, values in cls.OVERRIDES
                if field.name in values
            ]
            help = rules["help"] + (f" (default: {'; '.join(map(str, defaults))})" * bool(defaults))
            names = [f"--{name}" for name in (field.name, rules.get("alias")) if name]
            if kind is not bool:
                parser.add_argument(*names, help=help, **options)
                continue
            parser.add_argument(*names, help=help, action="store_true")
            if defaults:  # it can be on without being asked for
                parser.add_argument(f"--no_{field.name}", dest=field.name, action="store_false")
        return parser

    @classmethod
    def parse(cls, description: str | None, argv: Sequence[str] | None) -> dict[str, Any]:
        """The flags that were given, and only those."""
        return vars(cls.parser(description).parse_args(argv))

    @classmethod
    def resolve(cls, given: dict[str, Any], **facts: Any) -> Self:
        """Complete the given settings with defaults. Overrides may depend on `facts` too."""
        values = {field.name: field.default for field in dataclasses.fields(cls)}
        for name in given.keys() - values.keys():
            near = "".join(f"; is it {n}?" for n in difflib.get_close_matches(name, values, 1))
            raise UserError(f"there is no setting {name}{near}")
        known = values | given | facts
        for conditions, defaults in cls.OVERRIDES:
            if all(known.get(name) == value for name, value in conditions.items()):
                values |= defaults
        return cls(**values | given)


@dataclass
class DataFlags(Flags):
    """Which images, and on which device."""

    dataset: Any = flag("cifar10", f"{', '.join(NAMED_SETS)}, a folder of images or an .npz file")
    data: str = flag("data", "where named data sets are kept", free=True)
    max_images: int | None = flag(None, "use a class-balanced subset of each split", low=2)
    image_size: int | None = flag(None, "resize the images' shorter side to this", low=8)
    eval_batch_size: int | None = flag(
        None, "images a batch outside training (default: to suit the device)", low=1, free=True
    )
    gpu: int | None = flag(None, "the GPU to use", low=0, free=True)
    device: str | None = flag(None, "cpu, cuda, cuda:N or mps (default: the best here)", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        # Absolute paths, so that a run resumes from any directory.
        self.data = str(Path(self.data).expanduser().resolve())
        if isinstance(self.dataset, str) and self.dataset not in (*NAMED_SETS, IN_MEMORY):
            self.dataset = str(Path(self.dataset).expanduser().resolve())


@dataclass
class RunFlags(DataFlags):
    """What all scripts that train have in common. Each gives its own recipe as the defaults."""

    no_flip: bool = flag(False, "never mirror images, as digits and text require")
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
        "auto", "plain runs the modules as they are written", choices=("auto", "plain"), free=True
    )
    seed: int = flag(0, "seeds the weights, batches and breeding", low=0)
    save: str | None = flag(None, "the run's folder (default: a new one under runs/)", free=True)
    resume: str | None = flag(None, "continue the run in this folder", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_amp:
            self.precision = "float32"

    def stored(self) -> dict[str, Any]:
        """The settings as plain data."""
        dataset = self.dataset if isinstance(self.dataset, str) else IN_MEMORY
        return vars(self) | {"dataset": dataset}

    @classmethod
    def resumed(cls, script: str, given: dict[str, Any]) -> Self:
        """The settings of the run in given['resume']. The other given ones must agree with them."""
        folder = Path(given["resume"])
        config = utils.read_json(path) if (path := folder / "config.json").is_file() else None
        if not isinstance(config, dict) or "script" not in config:
            raise UserError(f"--resume {folder} holds no run: it has no config.json of evnas")
        utils.check_format(config, path)
        if config["script"] != script:
            other = utils.command(config["script"], "--resume", folder)
            raise UserError(f"{folder} holds another script's run; use: {other}")
        if given.get("save") and Path(given["save"]).resolve() != folder.resolve():
            raise UserError(f"--save contradicts --resume: the run continues in {folder}")
        fields = dataclasses.fields(cls)
        before = {f.name: config.get(f.name, f.metadata.get("absent", f.default)) for f in fields}
        # A run goes on with the kind of device it had. Under torchrun each process picks its own.
        device = (
            config["device"].partition(":")[0] if parallel.world_size() > 1 else config["device"]
        )
        before |= {"gpu": None, "device": None if "gpu" in given else device}
        if "precision" in given:
            before["no_amp"] = False
        settings = cls.resolve(before | given)
        for name in (f.name for f in fields if f.name not in cls.free()):
            if (now := settings.stored()[name]) != before[name]:
                raise UserError(f"--{name} {now} contradicts {folder}, which has {before[name]}")
        return settings
