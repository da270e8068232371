"""Images read from disk as they are needed, with ImageNet's augmentation.

Memory holds the list of files and a few batches a worker, whatever the size of the data set.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import image_data
import image_files
import named_sets
import parallel
import utils
from flags import DataFlags
from image_data import Augmentation, Data, Spec
from image_files import Source
from utils import UserError

ZOOM = 256 / 224


class _Reader(Dataset[tuple[Tensor, int]]):
    """Indexed by (image, seed), so that the augmentation does not depend on the worker."""

    def __init__(self, source: Source, spec: Spec, augmentation: Augmentation | None) -> None:
        self.source, self.spec, self.augmentation = source, spec, augmentation

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int]:
        image = self.source[key[0]]
        if self.augmentation is None:
            image = self.spec.prepare(image)
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(utils.mix_seed(*key))
                image = self._augment(image, self.augmentation.flip)
        return image_files.as_float(image), int(self.source.labels[key[0]])

    def _augment(self, image: Tensor, flip: bool) -> Tensor:
        from torchvision.transforms import v2  # slow to import, and only this needs it

        image = v2.RandomResizedCrop(self.spec.shape[1:])(image)
        image = image_files.with_channels(image, self.spec.shape[0])
        image = v2.RandomHorizontalFlip(0.5 * flip)(image)
        if len(image) in (1, 3) and not image.is_floating_point():  # jitter is for photographs
            image = v2.ColorJitter(0.4, 0.4, 0.4, 0.2)(image)
        return image


class Stream:
    """A split with the interface of image_data.Images."""

    def __init__(
        self, source: Source, spec: Spec, device: torch.device, workers: int | None
    ) -> None:
        self.source, self.spec, self.device = source, spec, device
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.workers = min(8, cores) if workers is None else workers

    def __len__(self) -> int:
        return len(self.source)

    def batches(
        self, indices: list[Tensor], augmentation: Augmentation | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        seed = int(torch.randint(2**31, ()))
        keys: Any = ([(n, seed) for n in batch.tolist()] for batch in indices)
        loader = DataLoader(
            _Reader(self.source, self.spec, augmentation),
            batch_sampler=keys,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
        )
        moments = self.spec.moments(self.device)
        try:
            for images, labels in loader:
                x = image_data.normalise(images.to(self.device, non_blocking=True), moments)
                if augmentation and augmentation.cutout:
                    x = image_data.cutout(x, augmentation.cutout)
                yield x, labels.to(self.device, non_blocking=True)
        except UserError as error:  # a worker's comes wrapped in its traceback
            raise UserError(str(error).split("UserError: ")[-1]) from None


def imagenet_folder(data: Path) -> str:
    """DARTS's --data is the folder that holds imagenet/. P-DARTS's is that folder itself."""
    return str(data if (data / "train").is_dir() else data / "imagenet")


def load(
    flags: DataFlags, device: torch.device, workers: int | None, channels: int | None = None
) -> Data:
    """Open a data set for streaming. Every file's header is checked; the rest, when it is read."""
    found = image_data.open_splits(flags, device)
    found.splits.pop("val", None)
    sources = found.splits.values()
    paths = [s.items[n] for s in sources if isinstance(s.items, list) for n in s.indices]
    share = paths[parallel.rank() :: parallel.world_size()]
    for path in utils.Progress("checking the files")(share, len(share)):
        image_files.read_image(path, header_only=True)
    if not paths:  # arrays are in memory already, so checking all of them is quick
        for source in sources:
            for n in range(len(source)):
                source[n]

    examples = image_data.sample(found.splits["train"])
    side = flags.image_size or 224
    shape = (channels or (3 if paths else len(examples[0])), side, side)
    mean, std = named_sets.NORMALISATION["darts", "imagenet"]
    spec = Spec(found.classes, shape, mean, std, ZOOM)
    if shape[0] != 3 or any(x.is_floating_point() for x in examples):
        pixels = torch.stack([image_files.as_float(spec.prepare(x)) for x in examples])
        spec.mean, spec.std = image_data.measure(pixels)
    image_data.describe(flags, found, spec, ", cropped and resized as they are read")
    splits = {name: Stream(source, spec, device, workers) for name, source in found.splits.items()}
    return Data(spec, splits, image_data.fingerprint(found, [x.numpy() for x in examples]))
