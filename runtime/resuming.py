"""Continuing a run: which settings it keeps, and what its checkpoint must match."""

from pathlib import Path
from typing import Any, TypeVar

import utils
from runtime import devices, extensions
from runtime.presets import Settings
from runtime.run_files import FORMAT, Run, of_known_format
from runtime.run_flags import RunFlags
from utils import DeadEnd, UserError

_Flags = TypeVar("_Flags", bound=RunFlags)


def open_run(path: Path) -> Run:
    """Open a run's folder or checkpoint, whichever release wrote it."""
    run = Run(path)
    content = of_known_format(run.config, run.folder / "config.json")
    if not content and run.file.is_file():
        content = run.checkpoint
    if isinstance(content, dict) and content.get("format", FORMAT) < FORMAT:
        return extensions.migrated_run(run)
    return run


def resumed_flags(kind: type[_Flags], given: Settings) -> _Flags | None:
    """Return the flags of the run that --resume names, or None if a new run is to start.

    The other given settings must agree with that run's, unless their flags allow a change.
    """
    if not given.get("resume"):
        return None
    folder = Path(given["resume"]).expanduser()
    if given.get("save"):
        if Path(given["save"]).expanduser().resolve() != folder.resolve():
            raise UserError(f"--save contradicts --resume: the run continues in {folder}")
        if not (folder / "config.json").exists():  # the first start of a job on a cluster
            return None
    kind = kind.with_extensions()
    before = _stored_settings(kind, folder)
    flags = kind.resolve(kind.amended(_on_todays_device(before, given), given))
    changed = {name: x for name, x in flags.stored().items() if name in given and x != before[name]}
    if fixed := changed.keys() - kind.on_resume("free") - kind.on_resume("amend"):
        name = min(fixed)
        raise UserError(f"--{name} {changed[name]} contradicts {folder}, which has {before[name]}")
    flags.refuse_unused(changed)
    return flags


def _stored_settings(kind: type[RunFlags], folder: Path) -> Settings:
    """Return a run's settings. A flag that was added since it began gets its default."""
    if not folder.is_dir() or not (config := open_run(folder).config):
        raise UserError(f"--resume {folder} holds no run: it has no config.json of evnas")
    if config["script"] != kind.SCRIPT:
        other = utils.command(str(config["script"]), "--resume", folder)
        raise UserError(f"{folder} holds another script's run; use: {other}")
    fields = kind.fields()
    unknown = {name: x for name, x in config.items() if name not in fields}
    for extension, purpose in extensions.needed_by(unknown).items():
        extensions.need(extension, f"{folder}, which has {purpose},")
    return {name: config.get(name, field.default) for name, field in fields.items()}


def _on_todays_device(stored: Settings, given: Settings) -> Settings:
    """A run continues on the device that it had, unless the user names another."""
    settings = stored | {"gpu": None}  # config.json's `device` has the GPU's number
    if "gpu" in given:
        settings["device"] = None
    elif devices.world_size() > 1 and stored["device"]:  # each process picks its own GPU
        settings["device"] = stored["device"].partition(":")[0]
    if "precision" in given:
        settings["no_amp"] = False
    return settings


def restore(owner: Any, run: Run, identity: Settings, settings: Settings) -> None:
    """Load a run's checkpoint into `owner`, a search or a trainer, if it is this run's."""
    state = run.checkpoint
    try:
        for name, was in state["identity"].items():
            if was != identity.get(name, was):
                raise ValueError(f"its {name} is {was}, not {identity[name]}")
        length = "generations" if "generations" in settings else "epochs"
        done = max((line[length.removesuffix("s")] for line in state["history"]), default=0)
        if settings[length] < done:
            asked = f"--{length} {settings[length]}"
            raise UserError(f"{asked} contradicts {run.folder}, which has {done} already")
        owner.load_state_dict(state)
    except UserError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise DeadEnd(
            f"{run.file} does not fit config.json, which has been edited "
            f"or is another run's ({utils.first_line(error)})"
        ) from None
