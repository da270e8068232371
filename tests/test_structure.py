"""The rules of docs/architecture.md: which file may import which, and what an underscore means."""

import ast
import re

import pytest

from runtime import extensions
from support import CORE, PAPERS, ROOT

FOLDERS = [path.parent for path in ROOT.glob("*/__init__.py")]
SOURCE = [path for folder in (ROOT, *FOLDERS) for path in folder.glob("*.py")]
SOURCE.remove(ROOT / "test_core.py")
TREES = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE}
TREES |= {path: ast.parse(path.read_text("utf-8")) for path in ROOT.glob("benchmarks/*.py")}


def imported(nodes):
    """The project's files that these statements import."""
    for node in nodes:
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


def test_the_papers_files_import_only_each_other():
    papers = {ROOT / name for name in PAPERS}
    assert {other for path in papers for other in imported(ast.walk(TREES[path]))} < papers


def test_one_file_of_the_core_imports_the_extensions_and_only_within_functions():
    core, door = {ROOT / name for name in CORE}, ROOT / "runtime/extensions.py"
    assert [path for path in core if {*imported(ast.walk(TREES[path]))} - core] == [door]
    assert {*imported(TREES[door].body)} < core


@pytest.mark.parametrize("script", ["train_search.py", "train_final.py"])
def test_the_papers_scripts_name_no_flag_of_an_extension(script):
    names = {name for flags in extensions.FLAGS.values() for name in flags}
    text = (ROOT / script).read_text("utf-8")
    assert not names & {*re.findall(r"(?:--|flags\.|\n    )(\w+)(?=\W)", text)}


def test_no_extension_imports_a_script_but_to_train():
    """The experiments are experiment.py's own parts, and run the other scripts."""
    scripts = {ROOT / f"{name}.py" for name in ("train_search", "evaluate", "experiment")}
    for path in SOURCE:
        if path.parent not in (ROOT, ROOT / "experiments"):
            assert not scripts & {*imported(TREES[path].body)}, path


def test_an_underscore_name_is_used_only_in_its_file():
    names = {path: private_names(tree) for path, tree in TREES.items()}
    ours = set().union(*(names[path][0] for path in SOURCE))
    assert not [(path, x) for path, (own, used) in names.items() for x in (used - own) & ours]


def test_both_rules_see_a_breach():
    tree = ast.parse("from search_extras import trials\nfrom utils import _a\nflags._b(self._c)")
    assert {ROOT / "search_extras/trials.py", ROOT / "utils.py"} < {*imported(tree.body)}
    assert private_names(tree) == [set(), {"_a", "_b", "_c"}]
