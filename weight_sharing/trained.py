"""--supernet: an earlier search's supernet, or a state dict of one, as the input of a search."""

import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import genotypes
import utils
from runtime import datasets, devices, resuming
from runtime.datasets import Catalog, Data
from runtime.presets import Settings, words
from runtime.run_files import Run
from utils import UserError, say
from weight_sharing.scoring import FrozenSupernet

# What a search takes over from the supernet's run. Only the last two groups may be overridden.
_OF_NETWORK = "space primitives nodes init_channels layers num_cells sampling".split()
_OF_SPLITS = "max_images train_portion image_size supernet_image_size resize groups flatten".split()
_OF_PLACE = ["dataset", "data"]
_OF_SCORING = "bn decode decode_k score val_images size_weight eval_batch_size".split()
# The flags that decide a frozen supernet's scores.
SCORING_FLAGS = {"supernet", "gpu", "device", "precision", "no_amp", "backend", "mirror", "no_flip"}
SCORING_FLAGS |= {*_OF_NETWORK, *_OF_SPLITS, *_OF_PLACE, *_OF_SCORING, "as_is", "label_column"}
_WRAPPERS = r"^(module\.|_orig_mod\.)+"  # what DataParallel and torch.compile add to keys


def _open(path: str) -> Run:
    """Open the run that has the weights. One that was given --supernet itself has none."""
    run = resuming.open_run(Path(path))
    if run.config.get("supernet"):
        return _open(run.config["supernet"])
    if not run.file.is_file():
        raise UserError(f"--supernet {path} has no weights: {run.file} does not exist")
    return run


def _weights(run: Run) -> dict[str, Tensor]:
    content = run.checkpoint
    weights = content.get("state_dict", content) if isinstance(content, dict) else {}
    if not (
        isinstance(weights, dict) and any(re.search(r"_ops\.\d+\._ops", f"{x}") for x in weights)
    ):
        raise UserError(f"{run.file} holds no supernet")
    return {re.sub(_WRAPPERS, "", str(key)): x for key, x in weights.items()}


def settings_of(path: str, given: Settings, kind: Any) -> Settings:
    """Return the flags that follow from a supernet, and refuse `given` ones that contradict it.

    They include those that were left at their defaults, so that no preset changes the scores.
    """
    weights, config = _weights(run := _open(path)), resuming.open_run(Path(path)).config
    of_splits = [*_OF_SPLITS, *kind.describing("reading")]
    names = [*_OF_NETWORK, *of_splits, *_OF_PLACE, *_OF_SCORING, *kind.describing("images")]
    fields = kind.fields()  # which lack those of loading/, if that was not copied
    settings = {name: config.get(name, fields[name].default) for name in names if name in fields}
    if config.get("algo") == "gdas" or str(settings["sampling"]).endswith("()"):
        settings["sampling"] = "uniform"  # all that matters now is that it runs single paths
    if config:
        fixed = {name: x for name, x in settings.items() if name in (*_OF_NETWORK, *of_splits)}
    else:
        fixed = _sizes_of(weights, run.file)
        del settings["train_portion"]  # which depends on the data set
    for name, value in fixed.items():
        if name in given and words(given[name]) != words(value):
            theirs = f"--supernet {path}, which has {value}"
            raise UserError(f"--{name} {given[name]} contradicts {theirs}")
    return settings | fixed


def _sizes_of(weights: dict[str, Tensor], path: Path) -> Settings:
    """Work out the space and the size of a bare state dict."""
    if not isinstance(stem := weights.get("stem.0.weight"), Tensor):
        raise UserError(
            f"{path} does not have the keys of DARTS's supernet: it lacks stem.0.weight"
        )
    cells = {int(x[1]) for key in weights if (x := re.match(r"cells\.(\d{1,3})\.", key))}
    if not any("preprocess0" in key for key in weights):
        return {"space": "nb201", "init_channels": len(stem), "num_cells": len(cells) // 3}
    edges = {x[1] for key in weights if (x := re.match(r"cells\.0\._ops\.(\d+)", key))}
    nodes = next((n for n in range(2, 7) if len(genotypes.darts_edges(n)) == len(edges)), 4)
    return {"space": "darts", "init_channels": len(stem) // 3, "layers": len(cells), "nodes": nodes}


def load_data(flags: Any, device: torch.device, stored: Catalog | None) -> Data:
    """Read the images with the supernet's own splits, so that it validates on none it has seen."""
    run = _open(flags.supernet)
    stored = stored or (run.splits(flags) if run.config else None)
    if run.config and not stored:
        raise UserError(f"{run.folder} lacks its splits.csv: resume that run once to restore it")
    request = datasets.DataRequest(flags.space, stored, flags.train_portion, full_size=False)
    data = datasets.load(flags, device, request)
    if run.config.get("data_fingerprint") not in (data.fingerprint, None):
        raise UserError(f"these are not the images that the supernet of {run.folder} trained on")
    if not run.config:
        say(f"note: {run.file} does not record its training images, so some may be validated on")
    elif not (run.folder / "result.json").exists():
        say(f"note: the search in {run.folder} has not finished")
    return data


def load_into(supernet: Any) -> None:
    """Give a new `train_search.Supernet` the weights of --supernet."""
    run = _open(supernet.flags.supernet)
    weights = _weights(run)
    try:
        missing, unexpected = supernet.net.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise UserError(
            f"{run.file} does not fit the supernet: {str(error).splitlines()[1].strip()}"
        ) from None
    if missing := [key for key in missing if not key.endswith("num_batches_tracked")]:
        raise UserError(f"{run.file} does not fit the supernet: it lacks {missing[0]}")
    if unexpected := [key for key in unexpected if not key.startswith("alphas_")]:  # DARTS's own
        raise UserError(f"{run.file} does not fit the supernet, which has no {unexpected[0]}")
    # The images for --bn frozen are those of the supernet's own seed, whatever the search's is.
    supernet.calibration = supernet.calibration_images(run.config.get("seed", 0))


def fingerprint(path: str) -> int:
    """Return a number that changes with a supernet's weights."""
    weights = _weights(_open(path)).values()
    return zlib.crc32(b"".join(x.float().numpy().tobytes() for x in weights))


def load(path: str | Path, settings: Settings) -> FrozenSupernet:
    """Return the frozen supernet of a search with these settings and --supernet `path`."""
    import train_search

    settings = settings | {"supernet": path}
    flags = train_search.SearchFlags.resolve(settings)
    flags.refuse_unused(settings)
    device = devices.choose_device(flags.gpu, flags.device)
    with devices.running(device):
        search: Any = train_search.new_search(flags, flags.load_data(device), device, folder=None)
    frozen = search.fitness.source.frozen
    frozen.supernet.scoring = utils.Progress("scoring")
    return frozen
