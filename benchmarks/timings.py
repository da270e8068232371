"""The measurements that speed.py reports: of evnas, of the baseline and of the machine."""

import contextlib
import io
import multiprocessing
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import baseline
import genotypes
import novelty
import train_final
import train_search
from runtime import datasets, devices
from runtime.batches import Augmentation, InputSpec, TensorSplit
from runtime.blueprints import read_arch
from runtime.datasets import DataRequest
from runtime.spaces import SPACES
from train_imagenet import ImageNetFlags
from train_search import SearchFlags
from weight_sharing.pretraining import Pretraining
from whole_networks import recipe

# The cell that --preset fast finds.
SMALL = genotypes.Genotype201(("nor_conv_3x3",) * 3 + ("skip_connect",) + ("nor_conv_3x3",) * 2)
_OWN = {"arch": str(recipe.RESIDUAL), "skeleton": "pool3", "stem": "white", "head": "quarters"}
_OWN |= recipe.RECIPE | {"init_channels": 16, "num_cells": 1}
_QUICK = ("small", "own", "PlainCNN")
# The single paths that are timed. The second has every operation but `none`.
_MIXED = "nor_conv_3x3 nor_conv_1x1 nor_conv_3x3 skip_connect avg_pool_3x3 nor_conv_3x3"
PATHS = {
    "darts path": genotypes.EvNAS_A,
    "nb201 path": genotypes.Genotype201(tuple(_MIXED.split())),
}


@dataclass
class Setup:
    device: torch.device
    toy: bool = False  # small enough for a test; the figures then mean nothing
    quick: bool = False  # fewer of the baseline's batch sizes and, on a GPU, one process
    photographs: str | None = None  # for the loader: a folder with train/CLASS/
    compile_minutes: float = 0  # the time limit of torch.compile, for each baseline network

    def __post_init__(self):
        self.images, self.repeats, self.pop_size = (32, 1, 3) if self.toy else (2048, 3, 50)
        self.scored = 25_000 if self.device.type == "cuda" and not self.toy else self.images
        self.supernet = {"init_channels": 4, "layers": 3, "num_cells": 1} if self.toy else {}

    def steps_for(self, kind):
        """Return how many training steps make up one timing."""
        return 1 if self.toy else 40 if kind in _QUICK else 3 if self.device.type == "cpu" else 10

    def seconds(self, work, repeats=None):
        times = []
        for _ in range(repeats or self.repeats):
            torch.get_device_module(self.device).synchronize()
            start = time.perf_counter()
            work()
            torch.get_device_module(self.device).synchronize()
            times.append(time.perf_counter() - start)
        return np.array(times)

    def data(self, train, val=2):
        spec = InputSpec([*"0123456789"], (3, 32, 32), [0.5] * 3, [0.25] * 3)
        splits = {
            name: TensorSplit(*noise(count), spec, self.device)
            for name, count in (("train", train), ("val", val))
        }
        return datasets.Data(spec, splits, datasets.Catalog([], {}), "", spec.shape)

    def fitness(self, space, train, val, **settings):
        flags = SearchFlags.resolve({"space": space} | self.supernet | settings)
        return train_search.Supernet(flags, self.data(train, val), self.device)

    def final_flags(self, kind="final"):
        if kind == "own":  # this trains with Muon, and the baseline with the cheaper SGD
            return train_final.TrainFlags.resolve(_OWN)
        if kind == "PlainCNN":
            arch = read_arch(kind)
            settings = arch.training | {"arch": str(arch.cell)}
            return train_final.TrainFlags.resolve(settings)
        if kind == "small":
            size = {"arch": str(SMALL), "init_channels": 8, "num_cells": 1}
            return train_final.TrainFlags.resolve(size)
        return train_final.TrainFlags.resolve(self.supernet | {"arch": str(genotypes.EvNAS_A)})

    def plain(self, kind):
        """Return the baseline's network, and the arguments that it takes beside the images."""
        if kind in PATHS:
            space, path = path_of(kind)
            edges = genotypes.EDGES if space == "darts" else genotypes.EDGES_201
            cells = path.reshape(-1, *path.shape[-2:])
            chosen = [[(*edges[r], r, c) for r, c in np.argwhere(x).tolist()] for x in cells]
            return baseline.Path(self.plain(space)[0], chosen), []
        if kind == "own":
            return baseline.Own(16, 10).to(self.device), []
        if kind == "small":
            return baseline.Network201(8, 10, 1, SMALL.ops).to(self.device), []
        if kind == "final":
            flags = self.final_flags()
            net = baseline.Network(flags.init_channels, 10, flags.layers, genotypes.EvNAS_A)
            net.drop_path_prob = flags.drop_path_prob / 2
            return net.to(self.device), []
        flags = SearchFlags.resolve({"space": kind} | self.supernet)
        network = baseline.Network if kind == "darts" else baseline.Network201
        alpha = torch.rand(SPACES[kind].gene_shape, device=self.device)
        return network(flags.init_channels, 10, flags.depth).to(self.device), [alpha]


def path_of(kind):
    """Return the name of a timed path's space, and the path."""
    space = SPACES[kind.split()[0]]
    return space.name, space.decode(space.encode(PATHS[kind]), 1)


@contextlib.contextmanager
def compiling(setup, net, compiled, by_edge):
    """Apply torch.compile if `compiled`, and limit the time of the first calls made inside.

    `by_edge` compiles each edge alone, because the DARTS supernet is too large for one graph.
    """

    def give_up(*_):
        raise TimeoutError("out of time")

    if compiled:
        torch._dynamo.config.recompile_limit = 64  # beyond which an edge would stay as it is
        edges = [x for x in net.modules() if isinstance(x, baseline.MixedEdge)]
        for part in edges if by_edge else [net]:
            part.compile(dynamic=False)
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(round(60 * setup.compile_minutes))
    try:
        yield
    finally:
        signal.alarm(0)


def noise(count):
    return torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.arange(count) % 10


def individuals(space, count):
    return np.random.default_rng(0).random((count, *SPACES[space].gene_shape))


def _with_memory(measure, setup, *arguments):
    devices.choose_device(None, str(setup.device))
    # The baseline has cuDNN time its kernels, as the authors' programs do. evnas does not.
    torch.backends.cudnn.benchmark = theirs = measure in (plain_scoring, plain_training)
    as_in_a_run = contextlib.nullcontext() if theirs else devices.running(setup.device)
    if setup.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with contextlib.redirect_stdout(io.StringIO()) as said, as_in_a_run:
        result = measure(setup, *arguments)
    torch.backends.cudnn.benchmark = False
    for line in said.getvalue().splitlines():
        if line.startswith("note:"):  # such as that the fast path was not taken
            print(line)
    if setup.device.type == "cuda":
        return result, torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def alone(measure, setup, *arguments):
    """Call `measure` in a new process. Return its result, and the peak memory in GB."""
    if setup.toy or (setup.quick and setup.device.type == "cuda"):
        return _with_memory(measure, setup, *arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_memory, measure, setup, *arguments).result()


# Unless its name says otherwise, a measurement returns the images per second of each repeat.


@torch.no_grad()
def plain_scoring(setup, space, batch_size, images, compiled=False):
    net, alpha = setup.plain(space)
    # Like our side, it holds what any search does. torch's first optimiser imports 0.15 GB.
    momentum = [torch.zeros_like(p) for p in net.parameters()]
    _held = torch.optim.SGD(net.parameters()), momentum, setup.data(64, setup.images)
    x = torch.randn(batch_size, 3, 32, 32, device=setup.device)
    batches = max(1, images // batch_size)
    with compiling(setup, net, compiled, by_edge=space == "darts"):
        net(x, *alpha)
    work = setup.seconds(lambda: [net(x, *alpha).argmax(1) for _ in range(batches)])
    return batches * batch_size / work


def our_scoring(setup, space, precision="auto"):
    """Time the scoring of a candidate, with the preparing of its batch norms and its images."""
    scorer = setup.fitness(space, 64, setup.scored, precision=precision)
    alpha = torch.rand(SPACES[space].gene_shape, device=setup.device)
    for _ in range(getattr(scorer.backend, "calls_to_replay", 1)):
        scorer.count_correct(alpha, 0, setup.scored // (1 if alpha.is_cuda else 16))
    return setup.scored / setup.seconds(lambda: scorer.score(individuals(space, 1)))


def calibration_seconds(setup):
    scorer = setup.fitness("darts", 64, 2)
    warm = getattr(scorer.backend, "calls_to_replay", 1)
    return setup.seconds(lambda: scorer.score(individuals("darts", 1)), warm + setup.repeats)[warm:]


def plain_training(setup, kind, batch_size, compiled=False):
    net, alpha = setup.plain(kind)
    optimizer = torch.optim.SGD(net.parameters(), 0.025, 0.9, weight_decay=3e-4)
    x = torch.randn(batch_size, 3, 32, 32, device=setup.device)
    labels = torch.arange(batch_size, device=setup.device) % 10

    def steps():
        for _ in range(setup.steps_for(kind)):
            optimizer.zero_grad()
            heads = net(x) if kind == "final" else [net(x, *alpha)]
            weighted = zip((1, 0.4), heads, strict=False)
            sum(weight * F.cross_entropy(logits, labels) for weight, logits in weighted).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 5)
            optimizer.step()

    with compiling(setup, net, compiled, by_edge=kind == "darts"):
        steps()
    return setup.steps_for(kind) * batch_size / setup.seconds(steps)


def our_epoch(setup, kind, batch_size, **settings):
    """Return a function that runs a short epoch of the scripts' own loop, with augmentation.

    It leaves out the check with which an epoch begins. A real epoch has hundreds of steps, and
    docs/measurements.md gives the check's share of one.
    """
    images, settings = setup.steps_for(kind) * batch_size, settings | {"batch_size": batch_size}
    if kind in PATHS:
        space, path = path_of(kind)
        supernet = setup.fitness(space, images, 2, sampling=lambda *_: [path], **settings)
        supernet.learner.checks_each_epoch = False
        return Pretraining(supernet).epoch
    if kind in SPACES:
        supernet = setup.fitness(kind, images, 2, **settings)
        supernet.learner.checks_each_epoch = False
        return partial(supernet.train, individuals(kind, 2), 0)
    flags = replace(setup.final_flags(kind), **settings)
    run = train_final.Trainer(flags, setup.data(images), setup.device)
    run.learner.checks_each_epoch = False
    return partial(run.train_epoch, flags.epochs // 2)


def our_training(setup, kind, batch_size, precision="auto"):
    epoch = our_epoch(setup, kind, batch_size, precision=precision)
    return setup.steps_for(kind) * batch_size / setup.seconds(epoch, 1 + setup.repeats)[1:]


def gains_over_plain(setup, kind, precision):
    """Return the speed-ups over --backend plain in float32. The two are timed in turns."""
    batch_size = 4 if setup.toy else 64
    plain = our_epoch(setup, kind, batch_size, backend="plain", precision="float32")
    ours = our_epoch(setup, kind, batch_size, precision=precision)
    turns = range(1 + 3 * setup.repeats)
    return np.concatenate([setup.seconds(plain, 1) / setup.seconds(ours, 1) for _ in turns])[1:]


def generation_seconds(setup):
    """Time a whole search of one generation, from reading the images to writing the last file."""
    with tempfile.TemporaryDirectory() as folder:
        (x, y), (x_val, y_val) = noise(setup.images), noise(setup.images)
        arrays = {"x_train": x, "y_train": y, "x_val": x_val, "y_val": y_val}
        np.savez(f"{folder}/noise.npz", **arrays, x_test=noise(10)[0], y_test=y[:10])
        settings = {"generations": 1, "pop_size": setup.pop_size, "save": f"{folder}/run"}
        settings["mirror"] = "left-right"  # as in the papers, which measure none
        settings |= {"init_channels": 4, "layers": 3} if setup.toy else {}
        settings["device"] = str(setup.device)
        return setup.seconds(lambda: train_search.search(f"{folder}/noise.npz", **settings), 1)[0]


def madds_a_second(setup):
    """Return the machine's peak multiply-adds per second, measured with a wide convolution.

    A matrix product would fall far short of the peak on AMD's processors.
    """
    n = 64 if setup.device.type == "cpu" else 2048  # enough to keep the device busy
    shapes, layout = [(n, 128, 18, 18), (128, 128, 3, 3)], torch.channels_last
    x, weight = (torch.randn(size).to(setup.device, memory_format=layout) for size in shapes)
    return n * 16 * 16 * weight.numel() / setup.seconds(lambda: F.conv2d(x, weight), 200).min()


def scoring_seconds(setup, population, images):
    scorer = setup.fitness("darts", 64, images, layers=3)
    scorer.score(individuals("darts", 1))
    return setup.seconds(lambda: scorer.score(individuals("darts", population)))


def novelty_seconds(setup, archive):
    cells = [genotypes.connections(genotypes.derive(x)) for x in individuals("darts", archive)]
    return setup.seconds(lambda: novelty.novelty(cells[:20], cells))


def loading_seconds(setup, count, streamed):
    with tempfile.TemporaryDirectory() as folder:
        for n in range(count):
            Path(folder, str(n % 2)).mkdir(exist_ok=True)
            pixels = np.random.default_rng(n).integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{n % 2}/{n}.jpg")
        settings = {"dataset": folder, "image_size": 64, "workers": 0, "no_flip": True}
        flags = ImageNetFlags.resolve(settings)

        def stream():
            images = flags.load_data(setup.device, DataRequest()).splits["train"]
            for _ in images.batches(list(torch.arange(len(images)).split(32))):
                pass

        return setup.seconds(
            stream if streamed else lambda: datasets.load(flags, setup.device, DataRequest())
        )


def loader_rates(setup, folder, ours):
    """Time two workers that load 224-pixel training batches. Each epoch's start is included."""
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    if ours:
        flags = ImageNetFlags.resolve({"dataset": folder, "workers": 2})
        images = flags.load_data(setup.device, DataRequest()).splits["train"]
        batches = list(torch.randperm(len(images)).split(32))
        augmentation = Augmentation(["left-right"], 0)
        work = setup.seconds(lambda: [0 for _ in images.batches(batches, augmentation)], 4)
    else:
        recipe = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        recipe += [transforms.ColorJitter(0.4, 0.4, 0.4, 0.2), transforms.ToTensor()]
        recipe += [transforms.Normalize([0.5] * 3, [0.25] * 3)]
        images = ImageFolder(f"{folder}/train", transforms.Compose(recipe))
        options = {"persistent_workers": True, "pin_memory": setup.device.type == "cuda"}
        loader = torch.utils.data.DataLoader(images, 32, True, num_workers=2, **options)
        work = setup.seconds(lambda: [x.to(setup.device).shape for x, _ in loader], 4)
    return len(images) / work[1:]


def write_jpegs(folder, count, size):
    """Write JPEGs of smooth colours and grain, which compress about as much as photographs."""
    rng = np.random.default_rng(0)
    for n, split in enumerate(["train"] * count + ["val"] * 2):
        if n < 2:
            colours = Image.fromarray(rng.integers(40, 216, (30, 40, 3), dtype=np.uint8))
            grain = rng.integers(-16, 17, (size[1], size[0], 1), dtype=np.int16)
            Image.fromarray((colours.resize(size) + grain).astype(np.uint8)).save(
                f"{folder}/{n}.jpeg", quality=90
            )
        synset = Path(folder, split, f"n{n % 2:08}")  # as ImageNet's classes are named
        synset.mkdir(parents=True, exist_ok=True)
        Path(synset, f"{n}.jpg").hardlink_to(f"{folder}/{n % 2}.jpeg")
