"""Giving each core, or each of torchrun's processes, tasks of its own."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

import utils


@contextmanager
def alone() -> Iterator[None]:
    """Within this, a process of torchrun works as if there were no others."""
    if (count := utils.world_size()) > 1:
        os.environ["WORLD_SIZE"] = "1"
    try:
        yield
    finally:
        if count > 1:
            os.environ["WORLD_SIZE"] = str(count)


def can_fork() -> bool:
    """Whether copies of this process could train side by side. None can once autograd saw a GPU."""
    allowed = sys.platform == "linux" and not multiprocessing.current_process().daemon
    spare_cores = utils.world_size() == 1 and min(torch.get_num_threads(), utils.cores()) > 1
    return allowed and spare_cores and not torch.accelerator.is_available()


def _stop_quietly(worker: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or its death would hide our advice


def share_out(task: Callable[[str], Any], keys: list[str], fork: bool) -> Iterator[dict[str, Any]]:
    """Yields {key: task(key)} as they get done, by a fork for each core or torchrun's processes."""
    if fork and keys:
        yield from DataLoader(  # its workers have one thread each, and end when we do
            cast(Dataset[str], keys),
            batch_size=None,
            collate_fn=lambda key: {key: task(cast(str, key))},
            num_workers=min(len(keys), torch.get_num_threads(), utils.cores()),
            worker_init_fn=_stop_quietly,
            multiprocessing_context="fork",
        )
        return
    for first in range(0, len(keys), utils.world_size()):
        mine = keys[first + utils.rank() :][:1]
        with alone():
            done = {key: task(key) for key in mine}
        yield {key: value for part in utils.gather(done) for key, value in part.items()}
