"""Tests of backends/devices.py."""

import pytest
import torch

import stand_ins
import train_final
import utils
from backends import check
from runtime import devices
from support import CELL_201, CPU, TRAIN_201, refusal, words

pytestmark = pytest.mark.usefixtures("_an_old_gpu")


def test_an_error_that_leaves_the_gpu_unusable_ends_with_one_line(monkeypatch, capsys):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nand advice")

    monkeypatch.setattr(check, "fault", lambda *_: None)
    monkeypatch.setattr(stand_ins.Graph, "__enter__", fail)
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    message = refusal(train_final.main, *words(TRAIN_201 | {"arch": CELL_201}))
    assert "illegal memory access" in message and "--backend plain" in message
    assert "going on" not in capsys.readouterr().out


@pytest.mark.parametrize("has_nccl", [True, False])
def test_the_process_group_knows_its_gpu_and_does_without_nccl(has_nccl, monkeypatch):
    def init(backend, **options):
        raise LookupError(backend, options["device_id"])

    gpu = torch.device("cuda", 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(devices.dist, "rendezvous", lambda *a, **k: iter([[store]]))
    monkeypatch.setattr(devices.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(devices.dist, "init_process_group", init)
    monkeypatch.setenv("RANK", "0")
    store = devices.dist.HashStore()
    devices.dist.PrefixStore("0/1", store).set("device/1", "cuda")
    with pytest.raises(LookupError) as caught, devices.process_group(gpu):
        pass
    assert caught.value.args == (("nccl", gpu) if has_nccl else ("gloo", None))


@pytest.mark.parametrize(
    "cause", ["no kernel image is available\nfor the device", "driver is too old", "out of memory"]
)
def test_a_gpu_that_is_listed_but_unusable(cause, monkeypatch, capsys):
    def set_device(index):
        raise RuntimeError(cause)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    for gpu in None, 0:
        if cause == "out of memory":
            with pytest.raises(utils.UserError, match="no free memory"):
                devices.choose_device(gpu, None)
        else:
            assert devices.choose_device(gpu, None) == CPU
            (line,) = capsys.readouterr().out.splitlines()
            assert cause[:17] in line and "using the CPU" in line
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(utils.UserError, match=cause[:10].replace("out of mem", "no free mem")):
        devices.choose_device(None, None)


def test_processes_on_unlike_devices_end_with_the_cause(monkeypatch):
    store = devices.dist.HashStore()
    devices.dist.PrefixStore("0/1", store).set("device/1", "cuda")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(devices.dist, "rendezvous", lambda *a, **k: iter([[store]]))
    with pytest.raises(utils.UserError, match="devices are cpu, cuda"), devices.process_group(CPU):
        pass
