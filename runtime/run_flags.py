"""The flags that the scripts share: the data set, the device, and how a network is trained."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.batches import MIRRORS
from runtime.flags import IMAGES, RUN, SPEED, TRAINING, Flags, flag
from runtime.presets import Settings, words
from utils import UserError

_OWN_FOLDER_FIRST = ("mnist", "fashionmnist", "svhn")  # a folder of such a name is the user's
NAMED_SETS = ("cifar10", "cifar100", "imagenet16-120", "shapes", *_OWN_FOLDER_FIRST)
IN_MEMORY = "<Dataset object>"  # what config.json has in the place of a torch Dataset
# Limits far above real use, so that a slip of the finger is refused at once.
WIDTH: Settings = {"low": 2, "high": 4096}
LAYERS: Settings = {"low": 3, "high": 200}
NUM_CELLS: Settings = {"low": 1, "high": 100}


@dataclass
class DataFlags(Flags):
    """Which images a script reads, and on which device it computes."""

    dataset: Any = flag(
        "cifar10",
        f"the images: a folder, an .npz file, or one of {', '.join(NAMED_SETS)}",
        on_resume="amend",
    )
    gpu: int | None = flag(None, "the number of the GPU to use", low=0, on_resume="free")
    data: str = flag(
        "data",
        "the folder into which named data sets are downloaded",
        IMAGES,
        metavar="FOLDER",
        on_resume="free",
    )
    max_images: int | None = flag(
        None, "use at most this many images of each split, equally many per class", IMAGES, low=2
    )
    device: str | None = flag(
        None,
        "cpu, cuda, cuda:N, or mps for Apple's GPU (default: a GPU if there is one)",
        SPEED,
        on_resume="free",
    )
    eval_batch_size: int | None = flag(
        None,
        "the batch size for validating and testing (default: chosen for the device)",
        SPEED,
        low=1,
        on_resume="free",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # Paths become absolute, so that a run resumes from any directory.
        self.data = str(Path(self.data).expanduser().resolve())
        if isinstance(name := self.dataset, str):
            is_own_folder = name in _OWN_FOLDER_FIRST and os.path.exists(name)
            if is_own_folder or name not in (*NAMED_SETS, IN_MEMORY):
                self.dataset = str(Path(name).expanduser().resolve())
        elif name is not None and not (hasattr(name, "__getitem__") and hasattr(name, "__len__")):
            raise UserError(f"dataset must be a name, a path or a sized Dataset, not {name!r}")

    @property
    def named_set(self) -> bool:
        """Whether the data set is one that goes by a name, such as cifar10."""
        return isinstance(self.dataset, str) and self.dataset in NAMED_SETS


@dataclass
class RunFlags(DataFlags):
    """The flags of every script that trains. A script may give them other defaults."""

    seed: int = flag(0, "the random seed of the run", low=0)
    save: str | None = flag(
        None,
        "the folder that the run writes (default: a new one in runs/)",
        RUN,
        metavar="FOLDER",
        path=True,
        on_resume="free",
    )
    resume: str | None = flag(
        None,
        "continue the run in this folder. If --save names the same folder and there is no run "
        "yet, start one.",
        RUN,
        metavar="FOLDER",
        path=True,
        on_resume="free",
    )
    without_own_code: bool = flag(
        False,
        "resume a run that began with your own subclass or patch of evnas, although this program "
        "does not have it",
        on_resume="free",
    )

    mirror: Any = flag(
        None,
        f"flip training images at random in these ways: {', '.join(MIRRORS)} (default: left-right "
        "on named data sets; on your own images, the flips that are measured to keep the class)",
        IMAGES,
        metavar="FLIP",
        many=True,
    )
    no_flip: bool = flag(False, "never flip training images", IMAGES, describes="images")
    no_crop: bool = flag(
        False,
        "do not shift training images by a random crop. Use this if a pixel's position matters.",
        IMAGES,
        describes="images",
    )
    crop_padding: str = flag(
        "black",
        "the padding of the random crop: black, or repeats of the image's edge",
        IMAGES,
        choices=("black", "edge"),
        describes=("recipe", "images"),
    )
    cutout: bool = flag(
        True, "blank a random square of each training image", IMAGES, describes="recipe"
    )
    cutout_length: int | None = flag(
        None,
        "the side of the square that --cutout blanks (default: half the image's side)",
        IMAGES,
        low=0,
        describes="recipe",
    )

    batch_size: int = flag(
        64,
        "the number of images in a training step, over all GPUs",
        TRAINING,
        low=2,
        describes="recipe",
    )
    learning_rate: float = flag(
        0.025, "the initial learning rate", TRAINING, above=0, describes="recipe"
    )
    momentum: float = flag(0.9, "SGD's momentum", TRAINING, low=0, high=1, describes="recipe")
    nesterov: bool = flag(False, "use Nesterov momentum", TRAINING, describes="recipe")
    weight_decay: float = flag(
        3e-4, "the weight decay of all parameters", TRAINING, low=0, describes="recipe"
    )
    grad_clip: float = flag(
        5.0, "clip the gradient to this norm; 0 turns it off", TRAINING, low=0, describes="recipe"
    )

    accumulate: int = flag(
        1,
        "save memory by splitting each batch into this many parts, and adding up their gradients",
        SPEED,
        low=1,
        on_resume="free",
    )
    precision: str = flag(
        "auto",
        "the floating-point type; auto is mixed precision on CUDA, and float32 elsewhere",
        SPEED,
        choices=("auto", "float32", "bfloat16", "float16"),
        on_resume="free",
    )
    no_amp: bool = flag(
        False, "turn mixed precision off, like --precision float32", SPEED, on_resume="free"
    )
    backend: str = flag(
        "auto",
        "auto uses the fast implementations that pass a check on this device; plain runs the "
        "PyTorch modules exactly as they are written; record_edits is like auto, but also records "
        "a training step that you have edited as a CUDA graph",
        SPEED,
        choices=("auto", "plain", "record_edits"),
        on_resume="free",
    )

    def __post_init__(self) -> None:
        if self.grad_clip is None:
            self.grad_clip = 0.0
        super().__post_init__()
        if self.dataset is None:
            raise UserError("dataset must be a name, a path or a Dataset, not None")
        if self.no_amp and self.precision not in ("auto", "float32") and not self.resume:
            raise UserError(f"--no_amp contradicts --precision {self.precision}")
        if self.no_amp:
            self.precision = "float32"
        if isinstance(self.dataset, str) and self.dataset in ("mnist", "svhn"):
            self.no_flip = not self.mirror  # a flipped digit is no digit
        if self.mirror:
            self.mirror = words(self.mirror)
            if self.no_flip:
                raise UserError("--mirror cannot go with --no_flip")
            if set(self.mirror) - MIRRORS.keys():
                raise UserError(f"--mirror takes {', '.join(MIRRORS)}")

    def unused(self) -> dict[str, str]:
        reasons = {} if self.resume else {"without_own_code": "no run is resumed"}
        if not self.cutout:
            reasons["cutout_length"] = "--cutout is off"
        if self.nesterov and not self.momentum:
            reasons["nesterov"] = "--momentum is 0"
        if self.no_crop:
            reasons["crop_padding"] = "--no_crop turns the random crop off"
        return reasons

    def mirrors(self, shape: tuple[int, ...], measured: list[str] | None = None) -> list[str]:
        """Return the flips to train with: the user's, or else the measured, or else the papers'."""
        if "diagonal" in (self.mirror or []) and shape[1] != shape[2]:
            raise UserError("--mirror diagonal needs square images")
        if self.no_flip:
            return []
        return self.mirror or (["left-right"] if measured is None else measured)

    def changed(self, names: list[str]) -> Settings:
        """Return those of these settings that differ from the defaults of their flags."""
        values, fields = vars(self), self.fields()
        return {name: values[name] for name in names if values[name] != fields[name].default}

    def stored(self) -> Settings:
        """Return the settings as plain data. A user's function f becomes the text "f()"."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            name = getattr(value, "__name__", type(value).__name__)
            return f"{name}()" if callable(value) else value

        dataset = self.dataset if isinstance(self.dataset, str) else IN_MEMORY
        return {name: plain(x) for name, x in vars(self).items()} | {"dataset": dataset}

    def data_source(self) -> Settings:
        """Return the settings by which evaluate.py finds a network's data set again."""
        stored = self.stored()
        names = "dataset", "data", "max_images", "groups", *self.describing("reading")
        return {name: stored.get(name) for name in names}
