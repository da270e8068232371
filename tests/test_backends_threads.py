"""Tests of backends/threads.py."""

import subprocess
import sys

import pytest

from support import ENVIRONMENT, ROOT

WAITING = """
import os, queue, time, torch
from backends import threads
torch.set_num_threads(2)
x, answers = torch.zeros(2**17), queue.Queue()
x.add_(1)
threads._crowded = answers.get
threads.sleep_when_crowded()
for crowded in True, False, True:
    answers.put(crowded)
    time.sleep(0.5)
    print(len(os.listdir("/proc/self/task")), int(x.add_(1).mean()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only there")
def test_sleeping_threads_come_and_go_with_a_crowd_and_let_a_process_work_and_end():
    environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", WAITING], env=environment, timeout=100)
    crowded, alone, again = [[*map(int, line.split())] for line in output.splitlines()]
    assert crowded[0] == again[0] > alone[0] and (crowded[1], alone[1], again[1]) == (2, 3, 4)
