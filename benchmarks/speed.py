"""Time evnas beside the plain networks of baseline.py. Run nothing else meanwhile.

    python benchmarks/speed.py                          some hours on two cores
    python benchmarks/speed.py --compile_minutes 0      without the baseline under torch.compile
    python benchmarks/speed.py --only darts nb201       some of the sections

Each measurement has a process of its own, so that its peak memory is its own. The images are
noise, which takes as long as any others; the loader's are JPEGs.
Figures are medians, with the range in brackets.
"""

import argparse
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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import baseline
import genotypes
import model
import networks
import novelty
import train_final
import train_search
import utils
from runtime import datasets
from runtime.batches import Augmentation, Spec, Split
from runtime.datasets import Use
from runtime.spaces import SPACES, read_arch
from search_extras import fitnesses
from train_imagenet import ImageNetFlags
from train_search import SearchFlags

SECTIONS = "darts nb201 final small own backends generation loader scaling".split()
# The cell that --preset fast finds.
SMALL = genotypes.Genotype201(("nor_conv_3x3",) * 3 + ("skip_connect",) + ("nor_conv_3x3",) * 2)
_OWN = {"arch": str(networks.RESIDUAL), "skeleton": "pool3", "stem": "white", "head": "quarters"}
_OWN |= networks.RECIPE | {"init_channels": 16, "num_cells": 1}
_QUICK = ("small", "own", "PlainCNN")


@dataclass
class Setup:
    device: torch.device
    toy: bool = False  # small enough for a test; the figures then mean nothing
    quick: bool = False  # fewer of the baseline's batch sizes and, on a GPU, one process
    photographs: str | None = None  # for the loader: a folder with train/CLASS/
    compile_minutes: float = 0  # that torch.compile may take over a network of the baseline

    def __post_init__(self):
        self.images, self.repeats, self.pop_size = (32, 1, 3) if self.toy else (2048, 3, 50)
        self.scored = 25_000 if self.device.type == "cuda" and not self.toy else self.images
        self.supernet = {"init_channels": 4, "layers": 3, "num_cells": 1} if self.toy else {}

    def steps_for(self, kind):
        """Training steps to a timing."""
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
        spec = Spec([*"0123456789"], (3, 32, 32), [0.5] * 3, [0.25] * 3)
        splits = {
            name: Split(*noise(count), spec, self.device)
            for name, count in (("train", train), ("val", val))
        }
        return datasets.Data(spec, splits, datasets.Catalog([], {}), "", spec.shape)

    def fitness(self, space, train, val, **settings):
        flags = SearchFlags.resolve({"space": space} | self.supernet | settings)
        return train_search.Supernet(flags, self.data(train, val), self.device)

    def final_flags(self, kind="final"):
        if kind == "own":  # with Muon, which the baseline is spared
            return train_final.TrainFlags.resolve(_OWN, space="nb201")
        if kind == "PlainCNN":
            arch = read_arch(kind)
            settings = arch.training | {"arch": str(arch.cell)}
            return train_final.TrainFlags.resolve(settings, space="nb201")
        if kind == "small":
            size = {"arch": str(SMALL), "init_channels": 8, "num_cells": 1}
            return train_final.TrainFlags.resolve(size, space="nb201")
        return train_final.TrainFlags.resolve(self.supernet | {"arch": str(genotypes.EvNAS_A)})

    def plain(self, kind):
        """The baseline's network, and what it takes after the images."""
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


@contextlib.contextmanager
def compiling(setup, net, compiled, by_edge):
    """Around a network's first calls. The DARTS supernet is too large to compile as one graph."""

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
    utils.choose_device(None, str(setup.device))
    # The baseline has cuDNN time its kernels, as the authors' programs do. evnas does not.
    torch.backends.cudnn.benchmark = theirs = measure in (plain_scoring, plain_training)
    as_in_a_run = contextlib.nullcontext() if theirs else utils.running(setup.device)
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
    """(measure(setup, *arguments), peak GB), from a new process."""
    if setup.toy or (setup.quick and setup.device.type == "cuda"):
        return _with_memory(measure, setup, *arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_memory, measure, setup, *arguments).result()


# The measurements. Unless named otherwise they return images a second, one figure a repeat.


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
    """Whole candidates: calibration, folding and normalising the images are counted."""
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
    """A function that runs the scripts' own loop, augmentation included."""
    images, settings = setup.steps_for(kind) * batch_size, settings | {"batch_size": batch_size}
    if kind in SPACES:
        return partial(setup.fitness(kind, images, 2, **settings).train, individuals(kind, 2), 0)
    flags = replace(setup.final_flags(kind), **settings)
    run = train_final.Trainer(flags, setup.data(images), setup.device)
    return partial(run.train_epoch, flags.epochs // 2)


def our_training(setup, kind, batch_size, precision="auto"):
    epoch = our_epoch(setup, kind, batch_size, precision=precision)
    return setup.steps_for(kind) * batch_size / setup.seconds(epoch, 1 + setup.repeats)[1:]


def gains_over_plain(setup, kind, precision):
    """How many times as fast as --backend plain in float32, with the two taking turns."""
    batch_size = 4 if setup.toy else 64
    plain = our_epoch(setup, kind, batch_size, backend="plain", precision="float32")
    ours = our_epoch(setup, kind, batch_size, precision=precision)
    turns = range(1 + 3 * setup.repeats)
    return np.concatenate([setup.seconds(plain, 1) / setup.seconds(ours, 1) for _ in turns])[1:]


def generation_seconds(setup):
    """A whole search of one generation, from reading the images to the last file."""
    with tempfile.TemporaryDirectory() as folder:
        (x, y), (x_val, y_val) = noise(setup.images), noise(setup.images)
        arrays = {"x_train": x, "y_train": y, "x_val": x_val, "y_val": y_val}
        np.savez(f"{folder}/noise.npz", **arrays, x_test=noise(10)[0], y_test=y[:10])
        settings = {"generations": 1, "pop_size": setup.pop_size, "save": f"{folder}/run"}
        settings["mirror"] = "left-right"  # as in the papers, which measure none
        settings |= setup.supernet | {"device": str(setup.device)}
        return setup.seconds(lambda: train_search.search(f"{folder}/noise.npz", **settings), 1)[0]


def madds_a_second(setup):
    """A wide convolution at its best. On AMD's processors a matrix product falls far short."""
    shapes, layout = [(64, 128, 18, 18), (128, 128, 3, 3)], torch.channels_last
    x, weight = (torch.randn(size).to(setup.device, memory_format=layout) for size in shapes)
    return 64 * 16 * 16 * weight.numel() / setup.seconds(lambda: F.conv2d(x, weight), 200).min()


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
        flags = ImageNetFlags(dataset=folder, image_size=64, workers=0, no_flip=True)

        def stream():
            images = flags.load_data(setup.device, Use()).splits["train"]
            for _ in images.batches(list(torch.arange(len(images)).split(32))):
                pass

        return setup.seconds(
            stream if streamed else lambda: datasets.load(flags, setup.device, Use())
        )


def loader_rates(setup, folder, ours):
    """Training batches of 224 pixels, from two workers. Each pass starts as an epoch does."""
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    if ours:
        flags = ImageNetFlags.resolve({"dataset": folder, "workers": 2})
        images = flags.load_data(setup.device, Use()).splits["train"]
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


# The report.


def spread(values):
    return f"{np.median(values):.4g} ({np.min(values):.4g} to {np.max(values):.4g})"


def compare(name, plain, ours):
    """Each side is (rates, peak GB). The ratio's range sets the extremes against each other."""
    ratio = np.median(ours[0]) / np.median(plain[0])
    low, high = ours[0].min() / plain[0].max(), ours[0].max() / plain[0].min()
    print(
        f"{name}: {ratio:.1f}x ({low:.1f} to {high:.1f}); images/s: baseline {spread(plain[0])}, "
        f"evnas {spread(ours[0])}; peak GB: baseline {plain[1]:.2f}, evnas {ours[1]:.2f}"
    )
    return plain[0], ours[0]


def compare_compiled(ours, measure, setup, *arguments):
    if setup.compile_minutes:
        try:
            compare("  against torch.compile", alone(measure, setup, *arguments, True), ours)
        except Exception as error:  # which the compiler wraps around the alarm's
            print(f"  torch.compile failed within {setup.compile_minutes:g} minutes: {error!r:.80}")


def has_bfloat16(setup):
    """A processor that only emulates it would take hours."""
    return setup.device.type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def scoring(setup, space):
    sizes = [16, 32, 64, 128, 256] if setup.device.type == "cpu" else [512, 1024, 2048]
    sizes = sizes[:1] if setup.toy else sizes[1:] if setup.quick else sizes
    tried = {size: alone(plain_scoring, setup, space, size, setup.images // 8) for size in sizes}
    for size, (rates, peak) in tried.items():
        print(f"{space} baseline at batch {size}: {spread(rates)} images/s, {peak:.2f} GB")
    best = max(tried, key=lambda size: np.median(tried[size][0]))
    images = setup.images // 4 if setup.device.type == "cpu" else setup.images
    plain = alone(plain_scoring, setup, space, best, images)
    ours = alone(our_scoring, setup, space)
    rates = compare(f"{space} scoring (baseline batch {best})", plain, ours)
    compare_compiled(ours, plain_scoring, setup, space, best, images)
    share_of_the_machine(setup, space, rates[1], passes=1)
    other = "bfloat16" if setup.device.type == "cpu" else "float32"
    if space == "darts" and has_bfloat16(setup) and not setup.quick:
        compare(f"  with --precision {other}", plain, alone(our_scoring, setup, space, other))
    return rates


def training(setup, kind, batch_size):
    """We keep the recipe's batch. The baseline gets its fastest, but its memory is the recipe's."""
    batch_size = 4 if setup.toy else batch_size
    other = batch_size // 2 if setup.device.type == "cpu" else batch_size * 2
    tried = {size: alone(plain_training, setup, kind, size) for size in (batch_size, other)}
    best = max(tried, key=lambda size: np.median(tried[size][0]))
    plain = tried[best][0], tried[batch_size][1]
    name = f"{kind} training (batch {batch_size}, baseline {best})"
    rates = compare(name, plain, ours := alone(our_training, setup, kind, batch_size))
    compare_compiled(ours, plain_training, setup, kind, best)
    share_of_the_machine(setup, kind, rates[1], passes=3)
    if setup.device.type == "cuda" and not setup.quick:
        compare("  with --no_amp", plain, alone(our_training, setup, kind, batch_size, "float32"))
    return rates


def back_ends(setup):
    for kind in "PlainCNN", "nb201":
        for precision in ["float32", "bfloat16"] if has_bfloat16(setup) else ["float32"]:
            gains = alone(gains_over_plain, setup, kind, precision)[0]
            print(f"{kind} training in {precision}, against --backend plain: {spread(gains)}x")


def generation(setup, score, train):
    def plain(images, candidates):  # seconds, from each of the baseline's sampled candidates
        return images / np.median(train[0]) + candidates * images / score[0]

    ours = alone(generation_seconds, setup)[0]
    print(
        f"a generation of {setup.pop_size} on {setup.images} + {setup.images} images, run once: "
        f"{spread(plain(setup.images, setup.pop_size) / ours)}x; evnas {ours:.0f} s"
    )
    used = []

    def count(who, start, stop):  # how many images a race uses does not depend on who wins
        used.extend([stop - start] * len(who))
        return np.zeros(len(who))

    fitnesses.race(count, 50, 25_000)
    calibration = np.median(alone(calibration_seconds, setup)[0])
    an_image = 1 / np.median(score[1]) - calibration / setup.images
    ours = 25_000 / np.median(train[1]) + sum(used) * an_image + len(used) * calibration
    print(
        f"a paper-size generation with --race, calculated: {spread(plain(25_000, 50) / ours)}x; "
        f"{sum(used):,} images and {len(used)} calibrations of {calibration:.2f} s"
    )


def write_jpegs(folder, count, size):
    """Smooth colours under some grain, which take about as many bytes a pixel as a photograph."""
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


def loader(setup):
    def both(name, folder):
        plain, ours = (alone(loader_rates, setup, folder, side) for side in (False, True))
        compare(f"loader, {name} (baseline ImageFolder)", plain, ours)

    if setup.photographs:
        both(setup.photographs, setup.photographs)
    for count, size in [(4, (64, 48))] if setup.toy else [(1024, (500, 375)), (64, (4000, 3000))]:
        with tempfile.TemporaryDirectory() as folder:
            write_jpegs(folder, count, size)
            both("{}x{}".format(*size), folder)


def share_of_the_machine(setup, kind, rates, passes):
    """The definition's convolutions a second, against the most that the machine computes."""
    if setup.quick or setup.toy:
        return
    net, alpha = setup.plain(kind)
    net.forward = lambda x: type(net).forward(net, x, *alpha)
    madds, peak = model.count_madds(net, (3, 32, 32)), alone(madds_a_second, setup)[0]
    share = 100 * passes * madds * np.median(rates) / peak
    print(f"  {madds / 1e6:.0f} M MACs: {share:.0f} % of {peak / 1e9:.0f} G a second")


def scaling(setup):
    n = 2 if setup.toy else 64
    for name, measure, arguments in (
        ("population", scoring_seconds, lambda k: (k * max(1, n // 16), n)),
        ("validation images", scoring_seconds, lambda k: (1, k * 4 * n)),
        ("archive", novelty_seconds, lambda k: (k * 16 * n,)),
        ("images loaded", loading_seconds, lambda k: (k * 8 * n, False)),
        ("images streamed", loading_seconds, lambda k: (k * 8 * n, True)),
    ):
        small, large = (alone(measure, setup, *arguments(k)) for k in (1, 10))
        print(
            f"ten times the {name}: {spread(large[0] / np.median(small[0]))} times the time; "
            f"peak GB {small[1]:.2f}, then {large[1]:.2f}"
        )


def report(setup, sections=SECTIONS):
    sys.stdout.reconfigure(line_buffering=True)
    print(f"torch {torch.__version__}, {setup.device}, {torch.get_num_threads()} threads")
    if "darts" in sections or "generation" in sections:
        score, train = scoring(setup, "darts"), training(setup, "darts", 64)
    if "nb201" in sections:
        scoring(setup, "nb201")
        training(setup, "nb201", 64)
    if "final" in sections:
        training(setup, "final", 96)
    for kind in filter(sections.__contains__, _QUICK):
        training(setup, kind, 64)
    if "backends" in sections:
        back_ends(setup)
    if "generation" in sections:
        generation(setup, score, train)
    if "loader" in sections:
        loader(setup)
    if "scaling" in sections:
        scaling(setup)


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the best here)")
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=SECTIONS, help="timings")
    parser.add_argument("--photographs", help="time the loader on this train/CLASS/ folder too")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that it runs")
    return parser


if __name__ == "__main__":
    with utils.one_line_errors():
        own = parser(__doc__)
        own.add_argument("--compile_minutes", type=float, default=30, help="for each network")
        args = own.parse_args()
        device = utils.choose_device(None, args.device)
        report(Setup(device, args.toy, False, args.photographs, args.compile_minutes), args.only)
