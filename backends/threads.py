"""Keeps torch's CPU threads from spinning while they wait.

GNU OpenMP's threads spin for milliseconds between parallel regions. Beside other busy processes
they thereby use up their turn on the core, and a pass of thousands of regions crawls. The setting
for that is read when torch is imported, which is too early for us. But the library also stops
spinning once it has more threads than cores, so we give it some that sleep.
"""

import ctypes
import functools
import os
import threading

import torch


@functools.cache
def sleep_when_waiting() -> None:
    """For the rest of the process, unless the user has chosen how threads wait."""
    openmp = ctypes.CDLL(torch._C.__file__)  # whichever library torch is linked with
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if chosen or torch.get_num_threads() == 1 or not hasattr(openmp, "GOMP_parallel"):
        return
    team = max(2, openmp.omp_get_num_procs() + 3 - torch.get_num_threads())

    def keep_a_team() -> None:
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, team, 0)  # any harmless function
        threading.Event().wait()  # a team lasts as long as the thread that made it

    threading.Thread(target=keep_a_team, daemon=True).start()
