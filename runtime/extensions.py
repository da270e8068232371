"""The one place where the core, which holds the papers' method, reaches the extensions.

An extension is imported only when a flag or an input needs it. So the core also runs when it is
copied without them, and a flag that needs a missing extension then says what to copy.
"""

from pathlib import Path
from typing import Any

import evolution
from runtime import presets
from runtime.presets import Settings, words
from utils import UserError

_ROOT = Path(__file__).parents[1]

# The flags that each extension declares.
FLAGS = {
    "loading/": """image_size in_channels groups splits_of resize flatten dry_run as_is label_column
        leave_out is_class merge_spellings train_on_all""".split(),
    "checkpoints.py": ["weights"],
    "whole_networks/": "skeleton stem head views orthogonal".split(),
    "search_extras/": """fitness table minimise maximise race start_from max_queries max_params
        max_madds minutes final_channels final_layers final_num_cells finalists finalist_steps
        finalist_madds keep_fittest""".split(),
    "weight_sharing/": """sampling supernet supernet_epochs size_schedule supernet_image_size
        val_images score size_weight arch_learning_rate arch_weight_decay""".split(),
}
# The values of the core's own flags that it can handle alone.
CORE_DATASETS = ("cifar10", "cifar100", "shapes")
_CORE_PRESETS = ("paper", "demo")
_CORE_OBJECTIVES = ("accuracy", "novelty")


def has(extension: str) -> bool:
    """Tell whether this folder or file of evnas was copied along with the core."""
    return (_ROOT / extension).exists()


def need(extension: str, purpose: str) -> None:
    if not has(extension):
        raise UserError(f"{purpose} needs {extension} of evnas: copy it into {_ROOT}")


# Flags.


def needed_by(settings: Settings) -> dict[str, str]:
    """Return the extensions that these settings need, each with one flag that needs it."""
    needed = {}
    for extension, names in FLAGS.items():
        for name in filter(settings.get, names):
            needed[extension] = f"--{name}"
    if not _is_one_of(dataset := settings.get("dataset"), CORE_DATASETS):
        needed["loading/"] = f"--dataset {dataset}" if isinstance(dataset, str) else "a Dataset"
    if not _is_one_of(settings.get("algo"), tuple(evolution.ALGORITHMS)):
        needed["search_extras/"] = f"--algo {settings['algo']}"
    if not _is_one_of(settings.get("preset"), _CORE_PRESETS):
        needed["search_extras/"] = f"--preset {settings['preset']}"
    if not all(_is_one_of(x, _CORE_OBJECTIVES) for x in words(settings.get("objectives"))):
        needed["search_extras/"] = "an objective other than accuracy and novelty"
    if presets.is_baseline(settings.get("algo"), *presets.BASELINES):
        needed["weight_sharing/"] = f"--algo {settings['algo']}"
    if _is_one_of(settings.get("preset") or "paper", ("single_path",)):
        needed["weight_sharing/"] = needed["whole_networks/"] = "--preset single_path"
    if "weight_sharing/" in needed:
        needed.setdefault("search_extras/", needed["weight_sharing/"])
    return needed


def _is_one_of(value: Any, names: tuple[str, ...]) -> bool:
    return value is None or (isinstance(value, str) and value in names)


def flag_classes(script: str) -> list[type]:
    """Return the classes in which the extensions that are here declare their flags for a script."""
    classes: list[type] = []
    searches = script == "train_search"
    if searches and has("search_extras/") and has("weight_sharing/"):
        from weight_sharing.flags import WeightSharingFlags

        classes.append(WeightSharingFlags)
    if searches and has("search_extras/"):
        from search_extras.flags import ExtraSearchFlags

        classes.append(ExtraSearchFlags)
    if not searches and has("checkpoints.py"):
        from checkpoints import FineTuningFlags

        classes.append(FineTuningFlags)
    if has("whole_networks/"):
        from whole_networks.flags import MuonFlags, SkeletonFlags

        classes += [MuonFlags] if searches else [SkeletonFlags, MuonFlags]
    if has("loading/"):
        from loading.flags import ImageFlags, SplitFlags, TrainingImageFlags

        classes += (
            [SplitFlags, ImageFlags] if searches else [TrainingImageFlags, SplitFlags, ImageFlags]
        )
    return classes


# Data, cells in files, and earlier runs.


def reads_images(flags: Any) -> bool:
    """Tell whether loading/ must read a run's images, because they are the user's or converted."""
    names = {*FLAGS["loading/"], "weights"} - {"splits_of", "resize", "flatten"}
    return any(map(vars(flags).get, names)) or not flags.named_set


def read_images(flags: Any, device: Any, request: Any) -> Any:
    need("loading/", "reading images of your own, resizing them or fine-tuning")
    from loading import reading

    return reading.load(flags, device, request)


def list_files(flags: Any, catalog: Any, folder: Path) -> None:
    """Write files.csv, which tells a user what has become of each of their files."""
    if not flags.named_set:
        from loading import summary

        summary.write_list(catalog, folder)


def dry_run(flags: Any, data: Any, folder: Path) -> Settings | None:
    """End a run that was only to read its data, and return its result. For any other, None."""
    if not getattr(flags, "dry_run", False):
        return None
    from loading import summary

    return summary.end_dry_run(data.catalog, folder)


def named_arrays(name: str, root: Path) -> Any:
    """Open one of the named data sets that the papers do not download, such as MNIST."""
    need("loading/", f"--dataset {name}")
    from loading import other_named_sets

    return other_named_sets.arrays(name, root)


def read_cell_file(text: str) -> Any:
    need("loading/", f"--arch {text}, which is no published name, cell or finished search,")
    from loading import cell_files

    return cell_files.read(text)


def migrated_run(run: Any) -> Any:
    """Return a run that an earlier release wrote, as this release would have written it."""
    need("loading/", f"{run.folder}, which an earlier release wrote,")
    from loading import migration

    return migration.upgraded(run)


# Training.


def inherited_settings(arch: Any, given: Settings, kind: Any) -> Settings:
    """Return the settings that a new training takes from --arch, --weights and their runs."""
    settings = {} if kind.IMAGENET else arch.training
    if given.get("weights"):
        need("checkpoints.py", "--weights")
        need("loading/", "--weights")
    elif not (arch.run or settings) or not has("loading/"):
        return settings
    from loading import parent_run

    settings = settings | parent_run.network_and_recipe(arch.run, kind) | {"splits_of": arch.run}
    if given.get("weights"):
        import checkpoints

        trained, network = checkpoints.to_fine_tune(given, kind.IMAGENET)
        settings |= parent_run.recipe(trained.run, kind) | network
    if settings["splits_of"]:
        settings |= parent_run.image_settings(Path(settings["splits_of"]), given, kind)
    return parent_run.with_scaled_warm_up(settings, given)


def pretrained_network(flags: Any) -> Any:
    """Return the network that a training starts from, or None if it needs none."""
    has_begun = flags.resume and Path(flags.resume, "checkpoint.pt").exists()
    if has_begun or not getattr(flags, "weights", None):
        return None
    import checkpoints

    return checkpoints.to_fine_tune(vars(flags), flags.IMAGENET)[0]


def skeleton_network(blueprint: Any, cell: Any, classes: int, channels: int) -> Any:
    """Build a network whose layers around the cells are not the papers'."""
    need("whole_networks/", f"--skeleton {blueprint.skeleton}")
    from whole_networks import skeletons

    size, ends = (blueprint.init_channels, blueprint.depth), (channels, classes)
    return skeletons.Network(
        cell, blueprint.skeleton, blueprint.head, size, ends, blueprint.stem, blueprint.views
    )


def adapt_optimizer(optimizer: Any, net: Any, flags: Any) -> None:
    if getattr(flags, "orthogonal", False):
        from whole_networks import muon

        muon.orthogonalise(optimizer, net)


def fast_backend(net: Any, options: Any) -> Any:
    """Return a back end that runs this network faster than its modules do, if one is here."""
    if not has("backends/"):
        return None
    if getattr(net, "runs_one_path", False):
        from weight_sharing import cpu_backend

        return cpu_backend.choose(net, options)
    import backends

    return backends.choose(net, options)


# Searching.


def extended_search(flags: Any, supernet: Any, data: Any, device: Any, folder: Any) -> Any:
    """Return the search that the extensions' flags describe, or None if there are no such flags."""
    if not hasattr(flags, "fitness"):
        return None
    if flags.preset == "own":
        from whole_networks import network_search

        return network_search.new_search(flags, data, device, folder)
    from search_extras import cell_search

    return cell_search.new_search(flags, supernet, data, device, folder)


def draw_pictures(folder: Path) -> None:
    if has("visualize.py"):
        import visualize

        if visualize.available():
            visualize.draw_run(folder)
