"""Reading other people's pickles without running any code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from utils import UserError

# What pickled numpy values ask for, under numpy 1's names and numpy 2's.
NUMPY_GLOBALS: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.multiarray.{name}": example.__reduce__()[0]
    for core in ("core", "_core")
    for name, example in (("scalar", np.float64()), ("_reconstruct", np.empty(0)))
}


def unpickle(file: IO[bytes], path: Path, allowed: Mapping[str, Any]) -> Any:
    """Read a pickle that may refer to nothing but `allowed`, a map from 'module.name'."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise UserError(f"{path} asks for {module}.{name}, which is not allowed")
            return allowed[f"{module}.{name}"]

    try:
        return Restricted(file, encoding="latin1").load()
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is damaged or not a pickle ({error})") from None
