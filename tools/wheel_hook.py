"""Builds the flat modules into one package, `evnas`, with their sibling imports made relative."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# An editable install rewrites the checkout's modules in the same way, as they are imported.
_EDITABLE = """import importlib.machinery, re, sys

class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):  # never from the checkout's cached bytecode, which is the flat one's
        source = self.get_source(name)
        for pattern, relative in {rules!r}:
            source = re.sub(pattern, relative, source)
        return compile(source, self.path, "exec")

__path__ = [{root!r} + "/."]
sys.path_importer_cache[__path__[0]] = importlib.machinery.FileFinder({root!r}, (_Loader, [".py"]))
"""


class PackageHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        modules = [path for path in sorted(root.glob("*.py")) if not path.stem.startswith("test_")]
        names = "|".join(path.stem for path in modules)
        rules = [
            (rf"(?m)^import ({names})$", r"from . import \1"),
            (rf"(?m)^from ({names}) import ", r"from .\1 import "),
        ]
        if version == "editable":
            files = {"__init__.py": _EDITABLE.format(rules=rules, root=str(root))}
        else:
            files = {path.name: path.read_text("utf-8") for path in (*modules, root / "kernels.c")}
            for pattern, relative in rules:
                files = {name: re.sub(pattern, relative, text) for name, text in files.items()}
            files |= {"__init__.py": f'"""{self.metadata.core.description}."""\n', "py.typed": ""}
        self.folder = tempfile.TemporaryDirectory()
        included = {}
        for name, text in files.items():
            Path(self.folder.name, name).write_text(text, "utf-8")
            included[f"{self.folder.name}/{name}"] = f"evnas/{name}"
        build_data["force_include_editable" if version == "editable" else "force_include"] = (
            included
        )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
