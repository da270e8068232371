"""Keeps torch's CPU threads from spinning while other processes want their cores.

GNU OpenMP's threads spin for milliseconds between parallel regions. Beside other busy processes
they thereby use up their turn on the core, and a pass of thousands of regions crawls. Yet on an
idle machine, waking them for each region can double a small network's time. The setting is read
when torch is imported, once and too early for us. But the library also stops spinning while it has
more threads than cores, so we give it some that sleep, for as long as the machine is crowded.
"""

import ctypes
import functools
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_SCHEDULE = Path("/proc/self/schedstat")  # its second number: nanoseconds spent waiting for a core


def _crowded() -> bool:
    """Tell whether we wait for a core for over a tenth of the next half second."""
    if not _SCHEDULE.exists():
        time.sleep(3600)
        return True
    before = int(_SCHEDULE.read_text().split()[1])
    time.sleep(0.5)
    return int(_SCHEDULE.read_text().split()[1]) - before > 0.05e9


@functools.cache
def sleep_when_crowded() -> None:
    """Turn this on for the rest of the process, unless the user has chosen how threads wait."""
    openmp = ctypes.CDLL(torch._C.__file__)  # whichever library torch is linked with
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if chosen or torch.get_num_threads() == 1 or not hasattr(openmp, "GOMP_parallel"):
        return
    team = max(2, openmp.omp_get_num_procs() + 3 - torch.get_num_threads())

    def keep_a_team() -> None:  # which lasts as long as the thread that made it
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, team, 0)  # any harmless function
        while _crowded():
            pass

    def watch() -> None:
        with suppress(RuntimeError):  # no thread can start while Python exits
            while True:
                keeper = threading.Thread(target=keep_a_team, daemon=True)
                keeper.start()
                keeper.join()
                while not _crowded():
                    pass

    threading.Thread(target=watch, daemon=True).start()
