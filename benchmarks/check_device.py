"""Check every fast path on a device, and time it. It downloads nothing.

    python benchmarks/check_device.py --device cuda
    python benchmarks/check_device.py --device cuda --only      the checks alone

It prints the most important results first: whether the papers' networks agree with the plain
modules, their speed, whole runs, and rarer cases. A step that would begin too close to the end of
--minutes is listed as not run. The exit status is an error if a check fails.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import backends
import genotypes
import model
import operations
import speed
import train_final
import train_imagenet
import train_search
import utils
from backends import check
from runtime import devices, run_folder
from runtime.backend import BackendOptions
from runtime.run_files import load_tensors, read_history
from runtime.spaces import SPACES

LEARNING = "last loss over first"
RESERVE = 60  # seconds; a step is meant to take less on a GPU


def network(device, kind, width, depth, sides, **more):
    """Compare the device's back end with the plain modules. Yield (what, error, limit)."""
    torch.manual_seed(0)
    if kind in SPACES:
        net, more["gene_shape"] = SPACES[kind].supernet(width, 10, depth), SPACES[kind].gene_shape
    else:
        net = getattr(model, kind)(width, 10, depth, True, genotypes.EvNAS_A)
    options = BackendOptions(device, (3, *sides), devices.choose_dtype("auto", device), **more)
    for what, error in check.errors(backends.fastest(device), net.to(device), options).items():
        yield what, error, check.LIMITS[what]


def pooling(device):
    """Compare average pooling's gradient with the CPU's. CUDA has had a wrong kernel for it."""
    x, grads = torch.randn(4, 16, 9, 9, generator=torch.Generator().manual_seed(0)), []
    ours = operations.OPS["avg_pool_3x3"](16, 1, False)
    for pool, maps in (
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), x.clone()),
        (ours, x.to(device, memory_format=torch.channels_last)),
    ):
        grads += torch.autograd.grad(pool(maps.requires_grad_()).square().sum(), maps)
    yield "gradients", float((grads[1].cpu() - grads[0]).norm() / grads[0].norm()), 1e-5


def interrupted_and_resumed(run, folder, **settings):
    """Stop a run after its first checkpoint, resume it, and return its history."""
    save = run_folder.RunFolder.save

    def save_and_stop(folder, state):
        save(folder, state)
        raise KeyboardInterrupt

    with (
        mock.patch.object(run_folder.RunFolder, "save", save_and_stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        run(save=folder, **settings)
    run(resume=folder)
    return read_history(Path(folder))


def whole_run(run, settings, fallbacks=0):
    """Check that a run learns, and that it gives the same result if it is stopped and resumed.

    After a resume, other steps run eagerly, and other steps are replayed from a CUDA graph.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()) as said,
        mock.patch("visualize.available", bool),
    ):
        run(save=f"{folder}/whole", **settings)
        notes = [line for line in said.getvalue().splitlines() if line.startswith("note:")]
        resumed = interrupted_and_resumed(run, f"{folder}/resumed", **settings)
        whole = read_history(Path(folder, "whole"))
        a, b = (load_tensors(path) for path in Path(folder).glob("*/checkpoint.pt"))
    for note in notes:
        print(f"       {note}")
    yield "unexpected or missing notes", abs(len(notes) - fallbacks), 1
    yield LEARNING, whole[-1]["loss"] / whole[0]["loss"], 1
    unlike = sum(not torch.equal(x, b["state_dict"][key]) for key, x in a["state_dict"].items())
    unlike += any(whole[-1].get(key) != resumed[-1].get(key) for key in ("population", "top1"))
    yield "differences after a resume", unlike, 1


class Smooth(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Unrecordable(nn.Module):
    def forward(self, x):
        return x * (x.abs().max().item() >= 0)


def with_operation(kind, settings, fallbacks=0):
    """Check a search in which a user's operation replaces NAS-Bench-201's pooling."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(operations.OPS, avg_pool_3x3=lambda *_: kind()))
        if fallbacks:  # a recording is tried only if the operation passes for a known one
            stack.enter_context(mock.patch("backends.edit_detection.is_known", lambda thing: True))
        yield from whole_run(train_search.search, settings, fallbacks)


def two_processes(device, settings):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", "--nproc_per_node=2", train_final.__file__]
        settings = settings | {"device": device.type, "save": folder}
        command += [f"--{name}={value}" for name, value in settings.items()]
        said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        history = read_history(Path(folder))
    yield "unexpected notes", said.count("note:"), 1
    yield LEARNING, history[-1]["loss"] / history[0]["loss"], 1


def steps(setup, timings):
    """Yield (name, function) for each check and timing, the most important first.

    A check's function yields (what, error, limit).
    """
    device, toy = setup.device, setup.toy
    records = backends.fastest(device) is backends.Cuda

    def net(kind, width, depth, sides, **more):
        size = (8, 1 if kind == "nb201" else 3, (16, 16)) if toy else (width, depth, sides)
        return partial(network, device, kind, *size, **more)

    def timing(section):
        return [(section, partial(speed.report, setup, [section]))] if section in timings else []

    # Neither half of the images fills its last batch, which so has a graph of its own.
    common = {"dataset": "shapes", "device": str(device), "batch_size": 16, "learning_rate": 0.02}
    common |= {"max_images": 90 if toy else 410, "init_channels": 2 if toy else 16}
    search = common | {"pop_size": 2, "generations": 4, "train_portion": 0.8}
    nb201 = search | {"space": "nb201", "num_cells": 1}
    final = common | {"layers": 3, "epochs": 4}

    def searching(settings):
        return partial(whole_run, train_search.search, settings)

    def training(script, **settings):
        return partial(whole_run, script.train, final | settings)

    yield "average pooling", partial(pooling, device)
    yield "DARTS supernet", net("darts", 16, 8, (32, 32))
    yield from timing("darts")
    yield "EvNAS_A", net("NetworkCIFAR", 36, 20, (32, 32))
    yield from timing("final")
    yield "NAS-Bench-201 supernet", net("nb201", 16, 5, (32, 32))
    yield from timing("nb201")
    yield "train_final", training(train_final)
    yield "EvNAS, darts", searching(search | {"layers": 3})
    racing = {"algo": "nevonas", "race": True, "accumulate": 2}
    yield "NEvoNAS, --race, --accumulate", searching(nb201 | racing)
    yield "train_imagenet", training(train_imagenet, image_size=64, workers=0 if toy else 2)
    yield "ImageNet network", net("NetworkImageNet", 48, 14, (224, 224))
    if device.type == "cuda":  # what older GPUs use, with loss scaling
        yield "train_final, float16", training(train_final, precision="float16")
        yield "search, float16", searching(nb201 | {"precision": "float16"})
    yield "--bn batch", searching(nb201 | {"bn": "batch"})
    yield "--no_amp, --bn running", searching(nb201 | {"no_amp": True, "bn": "running"})
    yield "a user's operation", partial(with_operation, nn.Tanh, nb201)
    if records:
        asked = nb201 | {"backend": "record_edits"}
        yield "a user's operation, recorded", partial(with_operation, Smooth, asked)
    yield "DARTS, 24 channels, 31x45", net("darts", 24, 3, (31, 45))
    yield "NAS-Bench-201, 40 channels, 28x28", net("nb201", 40, 1, (28, 28))
    if device.type == "cpu" or torch.cuda.device_count() > 1:
        yield "torchrun", partial(two_processes, device, final)
    for section in "generation", "loader", "scaling":
        yield from timing(section)
    # Last, in case a failed recording leaves the device unusable.
    yield "a failed recording", partial(with_operation, Unrecordable, nb201, int(records))


def main():
    parser = speed.parser(__doc__)
    parser.set_defaults(only=["darts", "nb201", "final"])
    parser.add_argument(
        "--minutes", type=float, help="the time limit (default: 10 on a GPU, and none on a CPU)"
    )
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    start, device, failed = time.monotonic(), devices.choose_device(None, args.device), 0
    seconds = 60 * (args.minutes or (10 if device.type == "cuda" else float("inf")))
    setup = speed.Setup(device, args.toy, quick=True, photographs=args.photographs)
    for name, step in steps(setup, args.only):
        if time.monotonic() - start > seconds - RESERVE:
            print(f"NOT RUN {name}: raise --minutes")
            continue
        try:
            for what, error, limit in step() or []:
                if args.toy and what == LEARNING:  # a toy run is too short to tell
                    continue
                verdict = "ok" if error < limit else "FAILED"
                print(f"{verdict:6} {name}: {what}: {error:.2g} (must be below {limit:g})")
                failed += not error < limit
        except Exception as error:  # the later steps may still tell something
            print(f"FAILED {name}: {type(error).__name__}: {error}")
            failed += 1
    print(f"{utils.duration(time.monotonic() - start)} in all")
    if failed:
        sys.exit(f"{failed} checks failed")


if __name__ == "__main__":
    with utils.one_line_errors():
        main()
