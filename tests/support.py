"""What the tests share: toy settings, made-up data sets and processes."""

import copy
import csv
import functools
import itertools
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import evaluate
import genotypes
import train_search
from backends import Cpu, winograd
from loading.flags import ImageFlags, SplitFlags
from runtime import datasets
from runtime.backend import Backend, BackendOptions
from runtime.blueprints import read_arch
from runtime.run_files import read_history
from runtime.run_flags import RunFlags
from runtime.spaces import DARTS

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}

PAPERS = "genotypes.py operations.py model_search.py model.py evolution.py novelty.py".split()
CORE = [*PAPERS, "train_search.py", "train_final.py", "utils.py"]
CORE += [f"runtime/{x.name}" for x in ROOT.glob("runtime/*.py")]

CPU = torch.device("cpu")
_TOY = {"dataset": "shapes", "max_images": 40, "image_size": 8, "init_channels": 2}
_TOY |= {"device": "cpu"}
SEARCH = _TOY | {"space": "nb201", "num_cells": 1, "pop_size": 3, "generations": 2}
DARTS_SEARCH = _TOY | {"layers": 3, "nodes": 2, "pop_size": 2, "generations": 2}
TRAIN = _TOY | {"layers": 3, "epochs": 1, "batch_size": 10}
TRAIN_201 = _TOY | {"num_cells": 1, "epochs": 1, "batch_size": 10}
CELL_201 = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|avg_pool_3x3~1|nor_conv_3x3~2|"


@dataclass
class ImageRunFlags(SplitFlags, ImageFlags, RunFlags):
    """The flags that loading/ reads, without those of any script."""


needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="workers are forked only on Linux with two cores or more",
)


def usable(settings):
    """Toy settings without those that this search would refuse, since it has no use for them."""
    unused = train_search.SearchFlags.resolve(settings).unused()
    return {name: x for name, x in settings.items() if name not in unused}


def load_data(flags, device, space, train_portion=None):
    use = datasets.DataRequest(space, None, train_portion, full_size=not train_portion)
    use.needs_val = getattr(flags, "keep", None) == "best"
    return datasets.load(flags, device, use)


def cell_of(arch):
    return read_arch(arch).cell


def final_network(space, cell, classes, channels):
    width, depth = space.final_size
    return space.network(width, classes, depth, False, cell, channels)


def stored_splits(folder):
    """The names of each split's images, as a person reads them in a run's folder."""
    splits = {}
    with Path(folder, "splits.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            splits.setdefault(row["split"], []).append(row["image"])
    return splits


def words(settings):
    """Settings as a command's arguments."""
    return [
        word
        for name, value in settings.items()
        for word in ([f"--{name}"] if value is True else [f"--{name}", str(value)])
    ]


def refusal(main, *arguments):
    """The one line with which a script's main gives up."""
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    message = exit.value.code
    assert message.startswith("error: ") and "\n" not in message
    return message


def start(script, *arguments, processes=1, threads=1):
    import forked

    return forked.Forked([str(ROOT / script), *map(str, arguments)], processes, threads)


def torchrun(script, *arguments):
    """Two processes, which are started again once if one of them dies."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher += ["--max_restarts", "1", "--nproc_per_node", "2"]
    command = [sys.executable, *launcher, ROOT / script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def populations(folder):
    return [line["population"] for line in read_history(Path(folder))]


def weights(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state_dict"]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def image_folder(root, classes=("a", "b"), count=6, shape=(8, 8, 3), extension="png", seed=0):
    """Noise, brighter from class to class."""
    rng = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        for n in range(count):
            pixels = rng.integers(100, size=shape) + 150 * number // len(classes)
            Image.fromarray(pixels.astype(np.uint8)).save(Path(root, name, f"{n}.{extension}"))
    return str(root)


def unpack_cifar(folder):
    """The first 100 test images of each class."""
    archive = SHARED / "data/cifar10_jpeg.tar.xz"
    subprocess.run(
        ["tar", "-xf", archive, "--wildcards", "*test/*/00??.jpg"], cwd=folder, check=True
    )
    return str(folder)


OPTIONS = BackendOptions(CPU, (3, 16, 16))


def toy_supernet(space, width):
    torch.manual_seed(0)
    return space.supernet(width, 10, 4 if space is DARTS else 1)


def assert_like_plain(net, x, *alpha):
    """Logits, gradients and statistics of a training pass, and then a supernet's scorer."""
    plain, ours = Backend(copy.deepcopy(net), OPTIONS), Cpu(net, OPTIONS)
    logits = [backend(x, *alpha) if alpha else backend(x)[0] for backend in (ours, plain)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    sum(F.cross_entropy(y, torch.arange(len(x))) for y in logits).backward()
    for (key, p), q in zip(plain.named_parameters(), ours.parameters(), strict=True):
        assert (q.grad - p.grad).norm() <= 0.02 * p.grad.norm() + 1e-6, key
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    if alpha:
        with torch.no_grad():
            scorers = [backend.scorer(*alpha, x) for backend in (ours, plain)]
            for images in torch.randn_like(x), x[:1]:
                torch.testing.assert_close(*(one(images) for one in scorers), atol=1e-4, rtol=0)


def loaded(dataset, train_portion=None, **settings):
    return load_data(ImageRunFlags(dataset=dataset, **settings), CPU, "darts", train_portion)


def npz(x, y, **more):
    np.savez("set.npz", x_train=x, y_train=y, **more)
    return "set.npz"


def noise_images(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def noise(cell):
    return np.random.default_rng(list(str(cell).encode())).random()


def dilated(cell):
    return sum(op == "dil_conv_3x3" for op, _ in cell.normal)


def save_noise(*paths, seed=None):
    """Noise: the same for one seed, and else another for each path."""
    for path in paths:
        rng = np.random.default_rng(list(path.encode()) if seed is None else seed)
        Path("set", path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="u1")).save(Path("set", path))


def write_table(header, rows, name="labels.csv"):
    Path("set", name).write_text("\n".join([header, *rows]))


def loaded_set(portion=None, **settings):
    return load_data(ImageRunFlags(**{"dataset": "set"} | settings), CPU, "darts", portion)


def split_sizes(data):
    return {name: len(split) for name, split in data.splits.items()}


def count_tested(**settings):
    return sum(map(sum, evaluate.evaluate(weights="run", **settings)["confusion"]))


def nearly(recorded):
    """Another processor rounds otherwise."""
    if isinstance(recorded, dict):
        return {key: nearly(x) for key, x in recorded.items()}
    if isinstance(recorded, list):
        return list(map(nearly, recorded))
    return pytest.approx(recorded, rel=2e-3) if isinstance(recorded, float) else recorded


@functools.cache
def _table_of_cells():
    cells = list(map(genotypes.Genotype201, itertools.product(genotypes.PRIMITIVES_201, repeat=6)))
    draws = np.random.default_rng(0).uniform(50, 95, (2, len(cells))).round(4)
    draws[:, list(map(genotypes.is_dead, cells))] = 10
    valid, test = (dict(zip(map(str, cells), x.tolist(), strict=True)) for x in draws)
    rows = "".join(f"{cell},{valid[cell]},{test[cell]}\n" for cell in valid)
    return valid, test, f"arch,cifar10_valid,cifar10_test\n{rows}"


def write_table_of_cells(name):
    """Made-up validation and test accuracies of NAS-Bench-201's cells. Dead ones guess."""
    valid, test, text = _table_of_cells()
    Path(name).write_text(text)
    return valid, test


def assert_winograd_like_torch(shapes):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for trial in range(shapes):
        n, c, k, h, w = rng.integers([1, 8, 8, 1, 1], [9, 50, 50, 19, 19]).tolist()
        c, k = (c // 8 * 8, k // 8 * 8) if trial % 3 else (c, k)
        x, weight = torch.randn(n, c, h, w), torch.randn(k, c, 3, 3) / (9 * c) ** 0.5
        inputs, pool = [x.requires_grad_(), weight.requires_grad_()], trial % 2 == 1
        whole = F.conv2d(x.double().relu(), weight.double(), padding=1).float()
        plain = F.max_pool2d(whole, 2, ceil_mode=True) if pool else whole
        grad, both = torch.randn_like(plain), (plain, winograd.convolve(x, weight, pool))
        results = [[y, *torch.autograd.grad(y, inputs, grad)] for y in both]
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
        with torch.no_grad():
            node = torch.ones_like(whole).contiguous(memory_format=torch.channels_last)
            winograd.add_to(node, x, weight)
        torch.testing.assert_close(node, whole + 1, atol=1e-4, rtol=1e-4)
