"""Builds the flat modules into one package, `evnas`, with their sibling imports made relative."""

import ast
import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# An editable install rewrites the checkout's modules in the same way, as they are imported.
_EDITABLE = """import importlib.machinery as machinery, re, sys

class _Loader(machinery.SourceFileLoader):
    def get_code(self, name):  # never from the checkout's cached bytecode, which is the flat one's
        source, depth = self.get_source(name), name.count(".") + self.is_package(name)
        for pattern, relative in {rules!r}:
            source = re.sub(pattern, relative.format("." * depth), source)
        return compile(source, self.path, "exec")

def _find_in(folder, path):
    class Finder(machinery.FileFinder):
        def find_spec(self, name, target=None):
            spec = super().find_spec(name, target)
            if spec and spec.submodule_search_locations:
                inner = spec.submodule_search_locations[0]
                spec.submodule_search_locations = _find_in(inner, inner + "/.")
            return spec

    sys.path_importer_cache[path] = Finder(folder, (_Loader, [".py"]))
    return [path]

__path__ = _find_in({root!r}, {root!r} + "/.")
"""


def _rewritten(path: Path, text: str, rules: list[tuple[str, str]], names: list[str]) -> str:
    """Return a module's text with relative imports. `path` is relative to the root."""
    for pattern, relative in rules:
        text = re.sub(pattern, relative.format("." * len(path.parts)), text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            imported = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported = [str(node.module)]
        else:
            continue
        if any(name.partition(".")[0] in names for name in imported):
            raise ValueError(f"{path}:{node.lineno}: cannot rewrite `{ast.unparse(node)}`")
    return text


class PackageHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        paths = [path for path in sorted(root.glob("*.py")) if not path.stem.startswith("test_")]
        folders = sorted(path.parent for path in root.glob("*/__init__.py"))
        names = [path.stem for path in paths + folders]
        paths += [path for folder in folders for path in folder.iterdir() if path.is_file()]
        sibling = "|".join(names)
        rules = [  # {} is a dot for each folder up to the package
            (rf"(?m)^( *)import ({sibling})$", r"\1from {} import \2"),
            (rf"(?m)^( *)from ((?:{sibling})[.\w]*) import ", r"\1from {}\2 import "),
        ]
        if version == "editable":
            files = {"__init__.py": _EDITABLE.format(rules=rules, root=str(root))}
        else:
            files = {"__init__.py": f'"""{self.metadata.core.description}."""\n', "py.typed": ""}
            for path in (path.relative_to(root) for path in paths if path.suffix in (".py", ".c")):
                text = (root / path).read_text("utf-8")
                files[path.as_posix()] = (
                    _rewritten(path, text, rules, names) if path.suffix == ".py" else text
                )
        self.folder = tempfile.TemporaryDirectory()
        included = {}
        for name, text in files.items():
            Path(self.folder.name, name).parent.mkdir(exist_ok=True)
            Path(self.folder.name, name).write_text(text, "utf-8")
            included[f"{self.folder.name}/{name}"] = f"evnas/{name}"
        build_data["force_include_editable" if version == "editable" else "force_include"] = (
            included
        )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
