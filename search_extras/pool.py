"""Running independent jobs side by side: one on each core, or in each of torchrun's processes."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import utils
from runtime import devices

_Task = Callable[[str], Any]
_Results = Generator[dict[str, Any], None, None]
_task: _Task  # in a worker, what it runs for each key


def can_fork() -> bool:
    """Tell whether forks of this process can train. They cannot once autograd has seen a GPU."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    return devices.world_size() == 1 and _cores() > 1 and not torch.accelerator.is_available()


def _cores() -> int:
    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))


def run_all(task: _Task, keys: list[str], fork: bool) -> _Results:
    """Yield {key: task(key)} for one or more keys at a time, in order, until all are done."""
    return _in_forks(task, keys) if fork and keys else _in_torchruns_processes(task, keys)


def _in_torchruns_processes(task: _Task, keys: list[str]) -> _Results:
    """Without torchrun there is one process, which runs the jobs one after another."""
    for first in range(0, len(keys), devices.world_size()):
        mine = keys[first + devices.rank() :][:1]
        parts = devices.gather({key: task(key) for key in mine})
        yield {key: value for part in parts for key, value in part.items()}


def _in_forks(task: _Task, keys: list[str]) -> _Results:
    """A fork inherits the task with its images, so only keys and results are sent."""
    context, others = multiprocessing.get_context("fork"), set(multiprocessing.active_children())
    with ProcessPoolExecutor(min(len(keys), _cores()), context, _start_worker, (task,)) as pool:
        futures = [pool.submit(_run_task, key) for key in keys]
        workers = set(multiprocessing.active_children()) - others
        try:
            for key, future in zip(keys, futures, strict=True):
                yield {key: future.result()}
        except BaseException:
            for worker in workers:  # or the pool would wait for all jobs
                worker.kill()
            raise


def _start_worker(task: _Task) -> None:
    global _task
    _task = task
    torch.set_num_threads(1)
    for number in signal.SIGINT, signal.SIGTERM:  # the parent gets them too, and ends its workers
        signal.signal(number, signal.SIG_IGN)
    utils.end_with_parent()


def _run_task(key: str) -> Any:
    return _task(key)
