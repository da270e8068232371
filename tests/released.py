"""What releases offer, as the lines of released.txt.

python tests/released.py list CHECKOUT      prints what a checkout offers
python tests/released.py check [PACKAGE]    prints what of released.txt is no longer offered
"""

import ast
import contextlib
import importlib
import inspect
import io
import re
import sys
from pathlib import Path


def defined(path):
    """The public names that a module defines, or lists in __all__."""
    for node in ast.parse(path.read_text("utf-8")).body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = [x.id for t in targets if t for x in ast.walk(t) if isinstance(x, ast.Name)]
        names = ast.literal_eval(node.value) if names == ["__all__"] else names
        yield from (name for name in [getattr(node, "name", "_"), *names] if name[0] != "_")


def arguments(function):
    """Their names, with = after an optional one, and * before one that is a keyword only."""
    marks = {inspect.Parameter.VAR_POSITIONAL: "...", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(p.kind) or "*" * (p.kind == p.KEYWORD_ONLY) + name + "=" * (p.default != p.empty)
        for name, p in inspect.signature(function).parameters.items()
    ]


def flags(module):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        module.main(["--help"])
    heads = re.findall(r"(?m)^  (-.*?)(?:  |$)", text.getvalue())
    return {flag for head in heads for flag in re.findall(r"--\w+", head)}


def offered(checkout):
    def line(name, thing):
        ours = getattr(thing, "__module__", "").partition(".")[0] in {*modules, "backends"}
        with contextlib.suppress(ValueError):  # an exception's class has no signature
            if ours and (inspect.isclass(thing) or inspect.isroutine(thing)):
                return f"{name}({', '.join(arguments(thing))})"
        return name

    sys.path.insert(0, str(checkout))
    modules = {path.stem: path for path in checkout.glob("*.py") if path.stem != "test_core"}
    for stem, path in modules.items():
        module = importlib.import_module(stem)
        for name in defined(path):
            yield line(f"{stem}.{name}", thing := getattr(module, name))
            bases = thing.__mro__ if inspect.isclass(thing) else []
            for base in (base for base in bases if base.__module__ in modules):
                inner = [x for x in vars(base) if x[0] != "_" and x != "T_destination"]
                yield from (line(f"{stem}.{name}.{x}", getattr(thing, x)) for x in inner)
        if hasattr(module, "main"):
            yield from (f"{stem} {flag}" for flag in flags(module))


def takes(now, before):
    """Whether every call that the arguments `before` allowed is allowed `now`."""
    for n, old in enumerate(before):
        if old.startswith("*") and old != "**":
            same = [x for x in now if x.strip("*=") == old.strip("*=")]
        else:
            same = now[-1:] if old == "**" else now[n : n + 1]
        if not any(x in (old, f"{old}=", old.lstrip("*") or old) for x in same):
            return False
    known = {old.strip("*=") for old in before}
    return all(x.endswith(("=", "**", "...")) or x.strip("*") in known for x in now)


def broken(package=""):
    """The lines of released.txt that no longer hold."""
    helps = {}
    for line in Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines():
        name, bracket, before = line.removesuffix(")").partition("(")
        stem, *path = re.split(r"[. ]", name)
        thing = importlib.import_module(f"{package}.{stem}".lstrip("."))
        if " " in name:
            helps[stem] = helps.get(stem) or flags(thing)
            holds = path[0] in helps[stem]
        else:
            for step in path:
                thing = getattr(thing, step, broken)
            holds = thing is not broken
            holds = holds and (
                not bracket or takes(arguments(thing), re.findall(r"[^, ]+", before))
            )
        if not holds:
            yield line


if __name__ == "__main__":
    task, *rest = sys.argv[1:]
    for found in sorted(offered(Path(*rest))) if task == "list" else broken(*rest):
        print(found)
