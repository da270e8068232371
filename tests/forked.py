"""Scripts in processes of their own. Starting Python and torch takes longer than a toy run, so
they are forks of a server that has imported this file.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys

import torch
import torch._dynamo  # which the first optimiser would import

import experiment  # noqa: F401
from backends import check, kernels, recheck

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])
kernels._library(), kernels._library(True)


def _run(command, output, environment, directory, threads):
    os.setsid()
    os.chdir(directory)
    os.environ.update(environment)
    for stream in 1, 2:
        os.dup2(output.fileno(), stream)
    sys.stdout = sys.stderr = open(1, "w", buffering=1)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(threads)
    check.fault = recheck.fault = lambda *_: None
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


class Forked:
    """As much of Popen as the tests need. Several processes get what torchrun would give them."""

    def __init__(self, command, processes=1, threads=1):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        group |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
        reader, writer = CONTEXT.Pipe(duplex=False)
        self.children, self.stdout = [], open(os.dup(reader.fileno()))  # noqa: SIM115
        for rank in map(str, range(processes)):
            own = group | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            arguments = command, writer, own if processes > 1 else {}, os.getcwd(), threads
            self.children.append(CONTEXT.Process(target=_run, args=arguments))
            self.children[-1].start()
        writer.close()
        self.pid = self.children[0].pid

    @property
    def returncode(self):
        codes = [child.exitcode for child in self.children]
        return next((code for code in codes if code != 0), 0)

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=60):
        for child in self.children:  # a toy run's output fits into the pipe
            child.join(timeout)
            assert child.exitcode is not None, "it has not ended"
        with self.stdout:
            return self.stdout.read(), None
