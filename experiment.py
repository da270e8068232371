"""Repeat searches over seeds and settings, and tabulate mean ± deviation.

    python experiment.py nb201 --table nas_bench_201.csv           one of the papers', by name
    python experiment.py sweep_k --preset demo --seeds 0 1         the same at a reduced size
    python experiment.py custom --settings "--knn 3" "--knn 9" --algo nevonas
    python experiment.py ranking --space nb201 --preset fast --table nas_bench_201.csv
    python experiment.py benchmark --table nas_bench_201.csv       algorithms, by their regret
    python experiment.py compare --arch MY_SEARCH --dataset my_images --epochs 20

Any flag of train_search.py applies to every search; in `compare`, any of train_final.py to every
training. The same command again, or --resume DIR alone, carries on where it was stopped.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import utils
from experiments import benchmark
from experiments.comparison import Comparison
from experiments.searches import PLANS, Searches
from runtime.flags import Parser, Settings
from train_search import SearchFlags
from utils import UserError


def _parser() -> Parser:
    parser = Parser(__doc__, "%(prog)s NAME [flags]")
    parser.add_argument("name", nargs="?", choices=PLANS, metavar="NAME", help=", ".join(PLANS))
    add = parser.add_argument_group("every experiment").add_argument
    add("--seeds", type=int, nargs="+", help="(default: as many as in the paper, from 18)")
    add("--save", help="the experiment's folder (default: runs/NAME)")
    add("--resume", help="continue the experiment in this folder")
    add = parser.add_argument_group("compare").add_argument
    add("--arch", nargs="+", action="extend", help="the cells; ResNet and PlainCNN are added")
    add("--params", type=float, help="their size, in millions (default: the first cell's)")
    add = parser.add_argument_group("the experiments that search").add_argument
    add("--settings", nargs="+", help="rows of custom, ranking or benchmark: flags, in quotes")
    add("--train", help="train each result, with these flags of train_final.py")
    add("--table", help="look the results up in this table: see nasbench.py")
    add("--column", help="the table's column for curves and ranking (default: a test one)")
    add(
        "--repeats",
        type=int,
        help="trainings of evnas_protocol's best (10); benchmark's seeds (200)",
    )
    add("--algos", nargs="+", help="the rows of benchmark (default: all algorithms)")
    add("--sample", type=int, default=200, help="cells to rank (default: 200)")
    return parser


def _check(args: Any, rest: list[str]) -> None:
    if not args.name:
        raise UserError(f"name one of {', '.join(PLANS)}")
    if args.name == "custom" and not args.settings:
        raise UserError("custom needs --settings")
    if args.settings and args.name not in ("custom", "ranking", "benchmark"):
        raise UserError("only custom, ranking and benchmark take --settings")
    if args.name == "compare" and not args.arch:
        raise UserError("compare needs --arch")
    if args.name != "compare" and (args.arch or args.params is not None):
        raise UserError("only compare takes --arch and --params")
    if args.params is not None and not args.params > 0:
        raise UserError(f"--params must be above 0, not {args.params}")
    if any(word.partition("=")[0] == "--seed" for word in rest):
        raise UserError("the experiment sets each run's --seed: use --seeds")
    if args.seeds and min(args.seeds) < 0:
        raise UserError(f"--seeds must be at least 0, not {min(args.seeds)}")
    if args.repeats is not None and args.repeats < 1:
        raise UserError(f"--repeats must be at least 1, not {args.repeats}")
    if args.sample < 2:
        raise UserError(f"--sample must be at least 2, not {args.sample}")


def _start(argv: list[str], folder: Path | None = None, device: Settings | None = None) -> None:
    args, rest = _parser().parse_known_args(argv)
    _check(args, rest)
    if args.name == "benchmark":
        return benchmark.run(args, rest, _folder(args))
    args.resume = args.resume or folder
    kind = Comparison if args.name == "compare" else Searches
    kind(args, rest, folder or _folder(args), device or {}).run(argv)


def _folder(args: Any) -> Path:
    return Path(os.path.expanduser(args.save or f"runs/{args.name}"))


def _resume(folder: Path, more: list[str], device: Settings) -> None:
    before = utils.read_json(folder / "experiment.json")
    args = _parser().parse_known_args(before["arguments"])[0]
    if more[:1] == [args.name]:  # the whole command has been given again
        more = more[1:]
    # Relative paths start where it began or, if that has been renamed, as far from its folder.
    directory = Path(before["directory"])
    moved = folder / os.path.relpath(directory, directory / _folder(args))
    with contextlib.chdir(next(path for path in (directory, moved, Path()) if path.is_dir())):
        _start([*before["arguments"], *more], folder, device)


def _with_lone_flags_quoted(argv: Sequence[str]) -> list[str]:
    """argparse would take a lone flag, such as "--race", for one of its own and not for a row."""
    switches = {name for name, x in vars(SearchFlags()).items() if isinstance(x, bool)}
    words: list[str] = []
    among_rows = False
    for word in argv:
        is_switch = not switches.isdisjoint([word[2:], word.removeprefix("--no_")])
        first = words[-1:] in (["--train"], ["--settings"])
        quoted = word[:1] == "-" and (first or (among_rows and is_switch))
        words.append(f" {word}" if quoted else word)
        if word[:2] == "--" and " " not in word and not quoted:
            among_rows = word == "--settings"
    return words


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        argv = _with_lone_flags_quoted(sys.argv[1:] if argv is None else argv)
        parser = Parser(None)
        parser.add_argument("--resume", type=lambda name: Path(name).expanduser().resolve())
        parser.add_argument("--gpu", type=int)
        parser.add_argument("--device")
        if {"-h", "--help"} & set(argv) or not parser.parse_known_args(argv)[0].resume:
            return _start(argv)
        args, more = parser.parse_known_args(argv)
        if (args.resume / "experiment.json").is_file():
            device = {"gpu": args.gpu, "device": args.device}
            _resume(args.resume, more, device if args.device or args.gpu is not None else {})
        elif _folder(_parser().parse_known_args(more)[0]).resolve() == args.resume:
            _start(argv)  # the same folder as --save
        else:
            raise UserError(f"--resume {args.resume} holds no experiment")


if __name__ == "__main__":
    main()
