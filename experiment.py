"""Repeat searches or trainings over seeds and settings, and tabulate mean ± standard deviation.

python experiment.py nb201 --table nas_bench_201.csv         one of the papers' experiments
python experiment.py sweep_k --preset demo --seeds 0 1       another, at a reduced size
python experiment.py custom --settings "--knn 3" "--knn 9" --algo nevonas
python experiment.py ranking --space nb201 --preset fast --table nas_bench_201.csv
python experiment.py benchmark --table nas_bench_201.csv
python experiment.py compare --arch runs/my-search --dataset my_images

the experiments:
  nb201               EvNAS and NEvoNAS in NAS-Bench-201's space, on its three data sets
  evnas_protocol      four EvNAS searches, whose best cell is then trained ten times
  evnas_ablations     EvNAS without decoding, mutation, crossover or selection
  nevonas_ablations   NEvoNAS with only one of its two objectives
  nevonas_front       a NEvoNAS search, and a training of each cell on its front
  sweep_k, sweep_population, sweep_mutation     EvNAS with three values of one setting
  custom              searches with the --settings that you give
  ranking             how well a fitness ranks the cells of a --table
  benchmark           how few queries of a --table each algorithm needs
  compare             several networks, trained by one recipe and at one size

Any flag of train_search.py goes to all searches that can use it. In compare, any flag of
train_final.py goes to all trainings. To continue, repeat the command or give --resume alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import utils
from experiments import benchmark, comparison, plans, ranking, searches, series
from experiments.plans import Plan
from runtime.flags import Parser
from runtime.presets import Settings
from runtime.run_flags import RunFlags
from train_final import TrainFlags
from train_search import SearchFlags
from utils import UserError


def _names() -> list[str]:
    return [*searches.PLANS, "benchmark", "compare"]


def _parser(with_name: bool) -> Parser:
    parser = Parser(__doc__, "%(prog)s NAME [flags]")
    parser.set_defaults(name=None)
    if with_name:
        parser.add_argument(
            "name", nargs="?", choices=_names(), metavar="NAME", help="the experiment"
        )
    add = parser.add_argument_group("every experiment").add_argument
    add(
        "--seeds",
        type=int,
        nargs="+",
        metavar="N",
        help="the seeds that this command runs. The tasks of a job array may each run their own, "
        "in one folder. (default: as many as in the paper, from 18 on)",
    )
    add("--save", metavar="FOLDER", help="the experiment's folder (default: runs/NAME)")
    add("--resume", metavar="FOLDER", help="continue the experiment in this folder")
    add = parser.add_argument_group("the experiments that search").add_argument
    add(
        "--settings",
        nargs="+",
        metavar="FLAGS",
        help="the rows of custom, ranking or benchmark: for each, search flags in quotes, "
        "perhaps after a name and a colon",
    )
    add(
        "--train",
        metavar="FLAGS",
        help="train each result, with these train_final.py flags in quotes",
    )
    add("--table", metavar="FILE", help="look the results up in this table of trained cells")
    add(
        "--column",
        type=str.lower,
        help="the column of --table that is plotted, ranked or searched (default: the data set's "
        "test accuracy; in benchmark, every validation column)",
    )
    for name, better in ("minimise", "lower"), ("maximise", "higher"):
        add(
            f"--{name}",
            f"--{name.replace('ise', 'ize')}",
            nargs="+",
            type=str.lower,
            metavar="COLUMN",
            help=f"the columns of --table in which {better} is better, if their names do not say",
        )
    add(
        "--repeats",
        type=int,
        metavar="N",
        help="how often evnas_protocol trains its best cell (default: 10), or how many seeds "
        "benchmark runs (default: 200)",
    )
    add("--algos", nargs="+", metavar="NAME", help="the algorithms of benchmark (default: all)")
    add(
        "--sample",
        type=int,
        metavar="N",
        help="the number of cells that ranking scores (default: 200)",
    )
    add = parser.add_argument_group("compare").add_argument
    add(
        "--arch",
        nargs="+",
        action="extend",
        help="the cells or runs' folders to compare; the baselines ResNet and PlainCNN are added",
    )
    add(
        "--params",
        type=float,
        metavar="X",
        help="the parameters of every network, in millions (default: those of the first)",
    )
    return parser


def _check(name: str, args: Any, rest: list[str]) -> None:
    of_searches = [x for x in _names() if x != "compare"]
    takers = {
        "settings": ["custom", "ranking", "benchmark"],
        "train": [x for x in _names() if x not in ("ranking", "benchmark")],
        "table": of_searches,
        "column": of_searches,
        "minimise": of_searches,
        "maximise": of_searches,
        "repeats": ["evnas_protocol", "benchmark"],
        "algos": ["benchmark"],
        "sample": ["ranking"],
        "arch": ["compare"],
        "params": ["compare"],
    }
    for option, names in takers.items():
        if getattr(args, option) is not None and name not in names:
            raise UserError(f"{name} does not take --{option}, which is for {', '.join(names)}")
    if name == "benchmark" and args.repeats and args.seeds:
        raise UserError("--repeats and --seeds both set the seeds of benchmark: give one of them")
    if args.params is not None and not args.params > 0:
        raise UserError(f"--params must be above 0, not {args.params}")
    if any(word.partition("=")[0] == "--seed" for word in rest):
        raise UserError("the experiment sets each run's --seed: use --seeds")
    if "--dry_run" in " ".join([*rest, *(args.settings or []), args.train or ""]).split():
        raise UserError("an experiment has no --dry_run: give that to train_final.py")
    if args.seeds and min(args.seeds) < 0:
        raise UserError(f"--seeds must be at least 0, not {min(args.seeds)}")
    if args.repeats is not None and args.repeats < 1:
        raise UserError(f"--repeats must be at least 1, not {args.repeats}")
    if args.sample is not None and args.sample < 2:
        raise UserError(f"--sample must be at least 2, not {args.sample}")


def _options(args: Any) -> Settings:
    """Return the given flags that a plan holds as they are."""
    table = args.table and str(Path(args.table).expanduser().resolve())
    options = {"table": table, "column": args.column, "repeats": args.repeats}
    options |= {"sample": args.sample, "seeds": args.seeds}
    options |= {"minimise": args.minimise, "maximise": args.maximise}
    return {name: x for name, x in options.items() if x is not None}


def _new_plan(args: Any, rest: list[str], folder: Path) -> Plan:
    _check(args.name, args, rest)
    if args.name == "custom" and not (args.settings or args.python_rows):
        raise UserError("custom needs --settings")
    if args.name == "compare" and not args.arch:
        raise UserError("compare needs --arch")
    plan = replace(Plan(args.name, {}, [], str(folder.resolve())), **_options(args))
    for option in "column", "minimise", "maximise":
        if getattr(args, option) and not args.table:
            raise UserError(f"--{option} needs a --table")
    if args.train is not None:
        training = plans.quoted_flags(TrainFlags, args.train, "--train")
        plans.refuse_untested(training)
        plan.training = plans.with_absolute_paths(training, TrainFlags.resolve(training))
    modules = {"benchmark": benchmark, "compare": comparison, "ranking": ranking}
    return modules.get(args.name, searches).complete(plan, args, rest)


def _stored_plan(args: Any, rest: list[str], folder: Path) -> tuple[Plan, Settings]:
    """Return the plan of --resume, and the flags such as --gpu that replace its own this time."""
    plan = plans.read_stored(folder)["plan"]
    _check(plan.name, args, rest)
    overrides = (TrainFlags if plan.name == "compare" else SearchFlags).parse(None, rest)
    fixed = overrides.keys() - RunFlags.on_resume("free")
    fixed |= {x for x in ("settings", "train", "algos", "arch", "params") if getattr(args, x)}
    if fixed:
        raise UserError(
            f"--resume keeps the plan of {folder}, so it cannot take --{min(fixed)}: to add rows, "
            "repeat the whole command with them"
        )
    if plan.name == "benchmark" and (args.column or args.minimise or args.maximise):
        raise UserError(f"the columns of {folder} are fixed: for another, choose a new --save")
    if overrides.keys() & {"gpu", "device"}:  # either replaces both
        overrides = {"gpu": None, "device": None} | overrides
    if plan.name == "benchmark" and args.repeats:  # which counts its seeds
        plan = replace(plan, seeds=[])
    return replace(plan, **_options(args)), overrides


def _folder(args: Any) -> Path:
    save = Path(args.save or f"runs/{args.name}").expanduser()
    if not args.resume:
        return save
    folder = Path(args.resume).expanduser()
    is_saved_there = bool(args.name) and save.resolve() == folder.resolve()  # as a job is
    if not (is_saved_there or (folder / "experiment.json").is_file()):
        raise UserError(f"--resume {folder} holds no experiment")
    if args.save and save.resolve() != folder.resolve():
        raise UserError(f"--save contradicts --resume: the experiment continues in {folder}")
    return folder


def _with_lone_flags_quoted(argv: Sequence[str]) -> list[str]:
    """Put a space before a row that is a single flag, such as "--race".

    argparse would otherwise take it for one of its own flags, and not for a value.
    """
    switches = {
        name for name, x in vars(SearchFlags.with_extensions()()).items() if isinstance(x, bool)
    }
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


def _parse(argv: list[str]) -> tuple[Any, list[str]]:
    """Return the experiment's own flags, and the words that are flags of its runs."""
    # Without a name, argparse would take the value of a run's flag, as in --device cpu, for one.
    is_named = not {*_names(), "-h", "--help"}.isdisjoint(argv)
    is_resumed = any(word.partition("=")[0] == "--resume" for word in argv)
    return _parser(with_name=is_named or not is_resumed).parse_known_args(argv)


def main(argv: Sequence[str] | None = None, rows: dict[str, Any] | None = None) -> None:
    """Run an experiment. `rows` are further rows of ranking or custom, by name.

    Each is a function of a cell, a subclass of `train_search.Supernet`, or a dict of settings. A
    dict may hold functions, and such a subclass under the key "Supernet".
    """
    with utils.one_line_errors():
        argv = _with_lone_flags_quoted(utils.command_line(argv))
        args, rest = _parse(argv)
        args.python_rows = {label: plans.python_row(label, x) for label, x in (rows or {}).items()}
        if rows and args.name not in ("ranking", "custom"):
            raise UserError("rows from Python need the whole command of ranking or custom")
        if not (args.name or args.resume):
            raise UserError(f"name one of {', '.join(_names())}")
        folder, overrides = _folder(args), Settings()
        if args.name:
            plan = _new_plan(args, rest, folder)
        else:
            plan, overrides = _stored_plan(args, rest, folder)
        plan = plan.with_code(args.python_rows)
        kinds: dict[str, type[series.Experiment]] = {
            "benchmark": benchmark.Benchmark,
            "compare": comparison.Comparison,
            "evnas_protocol": searches.EvnasProtocol,
            "nevonas_front": searches.NevonasFront,
            "ranking": ranking.Ranking,
        }
        experiment = kinds.get(plan.name, searches.Searches)(plan, folder, overrides)
        experiment.run(argv, accepts_other_code=bool(args.resume))


if __name__ == "__main__":
    main()
