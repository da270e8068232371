"""Time evnas beside the plain networks of baseline.py. Run nothing else meanwhile.

    python benchmarks/speed.py                          takes some hours on two cores
    python benchmarks/speed.py --compile_minutes 0      without the baseline under torch.compile
    python benchmarks/speed.py --only darts nb201       some of the sections

Each measurement runs in a new process, so that its peak memory can be told apart. The networks get
random images, which take as long as real ones, and the image loader gets JPEG files. Figures are
medians, with the range in brackets.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import model
import utils
from runtime import devices
from search_extras import racing
from timings import (
    Setup,
    alone,
    calibration_seconds,
    gains_over_plain,
    generation_seconds,
    loader_rates,
    loading_seconds,
    madds_a_second,
    novelty_seconds,
    our_scoring,
    our_training,
    plain_scoring,
    plain_training,
    scoring_seconds,
    write_jpegs,
)

SECTIONS = "darts nb201 paths final small own backends generation loader scaling".split()


def spread(values):
    return f"{np.median(values):.4g} ({np.min(values):.4g} to {np.max(values):.4g})"


def compare(name, plain, ours):
    """Print the speed-up of `ours` over `plain`. Each is (images per second, peak GB).

    The range runs from our slowest repeat against their fastest, to the reverse.
    """
    ratio = np.median(ours[0]) / np.median(plain[0])
    low, high = ours[0].min() / plain[0].max(), ours[0].max() / plain[0].min()
    print(
        f"{name}: {ratio:.1f}x ({low:.1f} to {high:.1f}); images/s: baseline {spread(plain[0])}, "
        f"evnas {spread(ours[0])}; peak GB: baseline {plain[1]:.2f}, evnas {ours[1]:.2f}"
    )
    return plain[0], ours[0]


def compare_compiled(ours, measure, setup, *arguments):
    if setup.compile_minutes:
        try:
            compare("  against torch.compile", alone(measure, setup, *arguments, True), ours)
        except Exception as error:  # which the compiler wraps around the alarm's
            print(f"  torch.compile failed within {setup.compile_minutes:g} minutes: {error!r:.80}")


def has_bfloat16(setup):
    """Tell whether the device has bfloat16. A CPU that emulates it would take hours to time."""
    return setup.device.type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def scoring(setup, space):
    sizes = [16, 32, 64, 128, 256] if setup.device.type == "cpu" else [512, 1024, 2048]
    sizes = sizes[:1] if setup.toy else sizes[1:] if setup.quick else sizes
    tried = {size: alone(plain_scoring, setup, space, size, setup.images // 8) for size in sizes}
    for size, (rates, peak) in tried.items():
        print(f"{space} baseline at batch {size}: {spread(rates)} images/s, {peak:.2f} GB")
    best = max(tried, key=lambda size: np.median(tried[size][0]))
    plain = alone(plain_scoring, setup, space, best, setup.images)
    ours = alone(our_scoring, setup, space)
    rates = compare(f"{space} scoring (baseline batch {best})", plain, ours)
    compare_compiled(ours, plain_scoring, setup, space, best, setup.images)
    share_of_the_machine(setup, space, rates[1], passes=1)
    other = "bfloat16" if setup.device.type == "cpu" else "float32"
    if space == "darts" and has_bfloat16(setup) and not setup.quick:
        compare(f"  with --precision {other}", plain, alone(our_scoring, setup, space, other))
    return rates


def training(setup, kind, batch_size):
    """Compare the speed of training. evnas uses `batch_size`.

    The baseline uses the faster of two batch sizes, but its memory is measured at `batch_size`.
    """
    batch_size = 4 if setup.toy else batch_size
    other = batch_size // 2 if setup.device.type == "cpu" else batch_size * 2
    tried = {size: alone(plain_training, setup, kind, size) for size in (batch_size, other)}
    best = max(tried, key=lambda size: np.median(tried[size][0]))
    plain = tried[best][0], tried[batch_size][1]
    name = f"{kind} training (batch {batch_size}, baseline {best})"
    rates = compare(name, plain, ours := alone(our_training, setup, kind, batch_size))
    compare_compiled(ours, plain_training, setup, kind, best)
    share_of_the_machine(setup, kind, rates[1], passes=3)
    if setup.device.type == "cuda" and not setup.quick:
        compare("  with --no_amp", plain, alone(our_training, setup, kind, batch_size, "float32"))
    return rates


def back_ends(setup):
    for kind in "PlainCNN", "nb201":
        for precision in ["float32", "bfloat16"] if has_bfloat16(setup) else ["float32"]:
            gains = alone(gains_over_plain, setup, kind, precision)[0]
            print(f"{kind} training in {precision}, against --backend plain: {spread(gains)}x")


def generation(setup, score, train):
    def plain(images, candidates):  # seconds, from each of the baseline's sampled candidates
        return images / np.median(train[0]) + candidates * images / score[0]

    ours = alone(generation_seconds, setup)[0]
    print(
        f"a generation of {setup.pop_size} on {setup.images} + {setup.images} images, run once: "
        f"{spread(plain(setup.images, setup.pop_size) / ours)}x; evnas {ours:.0f} s"
    )
    used = []

    def count(who, start, stop):  # how many images a race uses does not depend on who wins
        used.extend([stop - start] * len(who))
        return np.zeros(len(who))

    racing.race(count, 50, 25_000)
    calibration = np.median(alone(calibration_seconds, setup)[0])
    an_image = 1 / np.median(score[1]) - calibration / setup.images
    ours = 25_000 / np.median(train[1]) + sum(used) * an_image + len(used) * calibration
    print(
        f"a paper-size generation with --race, calculated: {spread(plain(25_000, 50) / ours)}x; "
        f"{sum(used):,} images and {len(used)} calibrations of {calibration:.2f} s"
    )


def loader(setup):
    def both(name, folder):
        plain, ours = (alone(loader_rates, setup, folder, side) for side in (False, True))
        compare(f"loader, {name} (baseline ImageFolder)", plain, ours)

    if setup.photographs:
        both(setup.photographs, setup.photographs)
    for count, size in [(4, (64, 48))] if setup.toy else [(1024, (500, 375)), (64, (4000, 3000))]:
        with tempfile.TemporaryDirectory() as folder:
            write_jpegs(folder, count, size)
            both("{}x{}".format(*size), folder)


def share_of_the_machine(setup, kind, rates, passes):
    """Print the plain network's multiply-adds at our speed, as a share of the machine's peak."""
    if setup.quick or setup.toy:
        return
    net, alpha = setup.plain(kind)
    net.forward = lambda x: type(net).forward(net, x, *alpha)
    madds, peak = model.count_madds(net, (3, 32, 32)), alone(madds_a_second, setup)[0]
    share = 100 * passes * madds * np.median(rates) / peak
    print(f"  {madds / 1e6:.0f} M MACs: {share:.0f} % of the peak of {peak / 1e9:.0f} G a second")


def scaling(setup):
    n = 2 if setup.toy else 64
    for name, measure, arguments in (
        ("population", scoring_seconds, lambda k: (k * max(1, n // 16), n)),
        ("validation images", scoring_seconds, lambda k: (1, k * 4 * n)),
        ("archive", novelty_seconds, lambda k: (k * 16 * n,)),
        ("images loaded", loading_seconds, lambda k: (k * 8 * n, False)),
        ("images streamed", loading_seconds, lambda k: (k * 8 * n, True)),
    ):
        small, large = (alone(measure, setup, *arguments(k)) for k in (1, 10))
        print(
            f"ten times the {name}: {spread(large[0] / np.median(small[0]))} times the time; "
            f"peak GB {small[1]:.2f}, then {large[1]:.2f}"
        )


def report(setup, sections=SECTIONS):
    sys.stdout.reconfigure(line_buffering=True)
    print(f"torch {torch.__version__}, {setup.device}, {torch.get_num_threads()} threads")
    if "darts" in sections or "generation" in sections:
        score, train = scoring(setup, "darts"), training(setup, "darts", 64)
    if "nb201" in sections:
        scoring(setup, "nb201")
        training(setup, "nb201", 64)
    if "paths" in sections:
        training(setup, "darts path", 64)
        training(setup, "nb201 path", 64)
    if "final" in sections:
        training(setup, "final", 96)
    if "small" in sections:
        training(setup, "small", 64)
    if "own" in sections:
        training(setup, "own", 64)
    if "backends" in sections:
        back_ends(setup)
    if "generation" in sections:
        generation(setup, score, train)
    if "loader" in sections:
        loader(setup)
    if "scaling" in sections:
        scaling(setup)


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--only",
        nargs="*",
        choices=SECTIONS,
        default=SECTIONS,
        metavar="SECTION",
        help=f"time only these of the sections {', '.join(SECTIONS)}",
    )
    parser.add_argument(
        "--photographs",
        metavar="FOLDER",
        help="also time the image loader on this folder, which holds train/CLASS/",
    )
    parser.add_argument("--toy", action="store_true", help="use tiny sizes, to see that it runs")
    return parser


if __name__ == "__main__":
    with utils.one_line_errors():
        own = parser(__doc__)
        own.add_argument(
            "--compile_minutes",
            type=float,
            default=30,
            help="the time that torch.compile may take for each baseline network (default: 30)",
        )
        args = own.parse_args()
        device = devices.choose_device(None, args.device)
        report(Setup(device, args.toy, False, args.photographs, args.compile_minutes), args.only)
