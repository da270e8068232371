"""What differs among people's GPUs: memory, precision, settings and platforms."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import genotypes
import memory
import model
import stand_ins
import train_final
import train_search
import utils
from backends import Cuda, check, devices, kernels, merged, replay
from runtime import testing
from runtime.spaces import DARTS, NB201
from runtime.training import Backend, Work
from stand_ins import Arithmetic, Graph, pretend_cuda
from support import CELL_201, ENVIRONMENT, ROOT, SEARCH, TRAIN, refusal, words

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _an_old_gpu(monkeypatch):
    pretend_cuda(monkeypatch, (7, 5))


def test_the_graphs_share_a_pool_and_no_eager_step_runs_beside_it():
    def work(x):
        beside.append(len(step.recordings) if not torch._C._len_torch_dispatch_stack() else 0)
        return 2 * x

    beside, step = [], replay.Replayed(work, None)
    for size in [96, 96, 96, 96, 80] * 4:
        assert torch.equal(step(torch.ones(size)), torch.full((size,), 2.0))
    first, second = (graph for graph, *_ in step.recordings.values())
    assert first.pool() is second.pool() and not any(beside)


def test_a_failed_recording_drops_the_others_of_its_stream():
    step = replay.Replayed(lambda x: x * (x.sum().item() if len(x) == 80 else 80), lambda _: None)
    for size in [96, 96, 96, 80] * 3:
        step(torch.ones(size))
    replays = Graph.replays
    assert step(torch.ones(96))[0] == 80 and Graph.replays == replays > 0


def test_the_test_batch_suits_the_network():
    def size(width, asked=None):
        net = model.NetworkCIFAR(width, 10, 3, False, genotypes.EvNAS_A).to("meta")
        return testing.eval_batch_size(asked, torch.device("meta"), (3, 32, 32), net)

    assert size(36) == 2**25 // (4 * 36 * 32 * 32) and size(4) == 1024 and size(36, 500) == 500


@pytest.mark.parametrize("script", [train_final, train_search])
def test_a_test_pass_that_will_not_fit_fails_within_the_first_steps(script, monkeypatch):
    def forward(self, *inputs, right=Backend.forward):
        if not torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return right(self, *inputs)

    monkeypatch.setattr(check, "fault", lambda *_: None)
    monkeypatch.setattr(Backend, "forward", forward)
    settings = SEARCH | {"bn": "batch"} if script is train_search else TRAIN | {"arch": CELL_201}
    assert "--eval_batch_size" in refusal(script.main, *words(settings | {"max_images": 400}))
    assert Graph.replays == 2  # of twenty steps or more


@pytest.mark.parametrize("command", memory.COMMANDS)
def test_the_default_runs_stay_on_the_device_and_within_the_manuals_memory(command):
    pytest.importorskip("triton")
    manual = (ROOT / "docs/speed.md").read_text("utf-8")
    stated = float(re.search(rf"\| `{command}` \| ([\d.]+)", manual)[1])
    needed, faults = memory.trace(command)
    assert not faults and 0.8 * stated < needed <= stated


def test_the_trace_notices_a_tensor_on_the_cpu_and_a_wait():
    with memory.Trace() as trace:
        x = torch.ones(250, device="meta") * torch.ones(())
        torch.ones(1).item()
    assert {"aten.mul.Tensor", "aten._local_scalar_dense.default"} <= trace.faults.keys()
    assert trace.peak >= 2 * x.nbytes > trace.now


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """Whole images. Of the check's batches only the last is compared, so that one is enough."""
    monkeypatch.setattr(check, "_smaller", lambda images: images)
    monkeypatch.setattr(check, "_noise", lambda work, _, right=check._noise: right(work, 3))
    monkeypatch.setattr(Cuda, "calls_to_replay", 1)
    torch.backends.cuda.matmul.allow_tf32 = True  # as in NVIDIA's containers
    with Arithmetic():
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(
    ("space", "depth", "seed", "dtype"),
    [(DARTS, 8, 2, torch.float32), (NB201, 5, 0, torch.bfloat16), (NB201, 5, 1, torch.float16)],
)
def test_the_check_accepts_the_default_supernets(space, depth, seed, dtype):
    torch.manual_seed(utils.mix_seed(seed))
    work = Work(CPU, (3, 32, 32), dtype, gene_shape=space.gene_shape)
    assert check.fault(Cuda, space.supernet(16, 10, depth), work) is None
    assert torch.backends.cuda.matmul.allow_tf32


NEW_SETTING = """
import torch, backends
from runtime import spaces
from runtime.training import Work
root = torch.backends
owners = root, root.cudnn, root.cudnn.conv, root.cuda.matmul, root.mkldnn.conv, root.mkldnn.matmul
root.fp32_precision = "tf32"
work = Work(torch.device("cpu"), (3, 8, 8), gene_shape=(6, 5))
assert type(backends.choose(spaces.NB201.supernet(2, 10, 1), work)) is backends.Cpu
assert {owner.fp32_precision for owner in owners} == {"tf32"}
root.fp32_precision = "ieee"  # the others still follow it
assert {owner.fp32_precision for owner in owners} == {"ieee"}
"""


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the setting is newer")
def test_the_check_takes_and_keeps_the_new_tf32_setting():
    subprocess.run([sys.executable, "-c", NEW_SETTING], env=ENVIRONMENT, check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_check_rejects_what_is_wrong_only_in_half_precision(dtype, monkeypatch):
    def average(x, stride, right=merged._average):
        return right(x, stride) * (x.dtype == torch.float32)

    torch.manual_seed(0)
    monkeypatch.setattr(merged, "_average", average)
    work = Work(CPU, (3, 8, 8), dtype, gene_shape=NB201.gene_shape)
    assert "in half precision are off" in check.fault(Cuda, NB201.supernet(8, 10, 1), work)


def test_a_training_is_checked_in_its_own_precision_and_tells_of_skipped_steps(monkeypatch, capsys):
    checked = []
    monkeypatch.setattr(check, "fault", lambda kind, net, work: checked.append(work.dtype))
    scaler = torch.amp.GradScaler
    for scale, warnings in (2.0**40, 1), (1.0, 0):
        monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, s=scale, **k: scaler(*a, s, **k))
        train_final.train(**TRAIN, arch=CELL_201, precision="float16")
        assert capsys.readouterr().out.count("4 of these 4 steps overflowed") == warnings
    assert checked == [torch.float16] * 2


def test_an_error_that_leaves_the_gpu_unusable_ends_with_one_line(monkeypatch, capsys):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nand advice")

    monkeypatch.setattr(check, "fault", lambda *_: None)
    monkeypatch.setattr(stand_ins.Graph, "__enter__", fail)
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    message = refusal(train_final.main, *words(TRAIN | {"arch": CELL_201}))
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
    with pytest.raises(LookupError) as caught, devices.group(gpu):
        pass
    assert caught.value.args == (("nccl", gpu) if has_nccl else ("gloo", None))


def test_the_c_kernels_do_not_depend_on_the_size_of_a_long(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(ctypes, "c_long", ctypes.c_int32)  # as on Windows
    assert ctypes.sizeof(kernels._shape.__wrapped__(torch.Size([1] * 4), (1, 1, 1), 1)) == 80
    source = re.sub(r"(?s)/\*.*?\*/", "", Path(kernels.__file__).with_suffix(".c").read_text())
    assert not re.search(r"\blong\b|c_u?long", source + Path(kernels.__file__).read_text())
