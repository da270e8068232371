"""The rules of docs/architecture.md: which file may import which, and what an underscore means."""

import ast
import re

from support import ROOT

FOLDERS = [path.parent for path in ROOT.glob("*/__init__.py")]
SOURCE = [path for folder in (ROOT, *FOLDERS) for path in folder.glob("*.py")]
SOURCE.remove(ROOT / "test_core.py")
TREES = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE}
TREES |= {path: ast.parse(path.read_text("utf-8")) for path in ROOT.glob("benchmarks/*.py")}


def layer(path):
    """Its row in the manual's table of layers, counted from the top."""
    table = (ROOT / "docs/architecture.md").read_text("utf-8").partition("| Layer |")[2]
    rows = [re.findall("`(.*?)`", row) for row in table.partition("\n\n")[0].splitlines()]
    name = path.relative_to(ROOT).as_posix()
    for wanted in name, name.partition("/")[0] + "/":
        for n in (n for n, row in enumerate(rows) if wanted in row):
            return n
    raise LookupError(f"{name} is in no layer")


def imported(tree):
    """The project's files that a module imports."""
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        for stem in (name.replace(".", "/") for name in names):
            yield from {ROOT / f"{stem}.py", ROOT / stem / "__init__.py"} & {*SOURCE}


def private_names(tree):
    """Those that a module defines, and those that it takes from elsewhere."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            on_self = ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)
            (defined if on_self else used).add(node.attr)
    return [{name for name in names if re.match("_[a-zA-Z]", name)} for names in (defined, used)]


def test_no_import_runs_up_the_table():
    pairs = [(path, other) for path in SOURCE for other in imported(TREES[path])]
    assert len(pairs) > 200 and not [(a, b) for a, b in pairs if layer(b) < layer(a)]


def test_an_underscore_name_is_used_only_in_its_file():
    names = {path: private_names(tree) for path, tree in TREES.items()}
    ours = set().union(*(names[path][0] for path in SOURCE))
    assert not [(path, x) for path, (own, used) in names.items() for x in (used - own) & ours]


def test_both_rules_see_a_breach():
    tree = ast.parse("from search_extras import trials\nfrom utils import _a\nflags._b(self._c)")
    assert (
        max(map(layer, imported(tree)))
        > min(map(layer, imported(tree)))
        < layer(ROOT / "learner.py")
    )
    assert private_names(tree) == [set(), {"_a", "_b", "_c"}]
