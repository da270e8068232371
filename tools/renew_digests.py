"""Write backends/digests.py. Run this after you change a network and its back ends together.

PYTHONPATH=. python tools/renew_digests.py
"""

import inspect
from pathlib import Path
from typing import Any

from torch import nn

import model
import model_search
import operations
from backends import digests, edit_detection, probes
from runtime.training import Learner
from train_final import Trainer
from train_search import Supernet
from weight_sharing import paths
from whole_networks import muon, skeletons


def current() -> dict[str, str]:
    # A method is hashed with the other methods that it calls, so it needs an instance.
    things: list[Any] = [object.__new__(Learner).step]
    things += [object.__new__(Supernet).loss, object.__new__(Trainer).loss]
    things += [muon.turn, model_search.calibrate]
    for module in operations, model_search, model, skeletons, probes, paths:
        classes = (x for x in vars(module).values() if inspect.getmodule(x) is module)
        things += [x for x in classes if isinstance(x, type) and issubclass(x, nn.Module)]
    return {f"{x.__module__}.{x.__qualname__}": edit_detection.digest(x) for x in things}


if __name__ == "__main__":
    lines = "".join(f'    "{name}": "{digest}",\n' for name, digest in current().items())
    Path(digests.__file__).write_text(f'"""{digests.__doc__}"""\n\nDIGESTS = {{\n{lines}}}\n')
