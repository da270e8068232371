"""The GPU memory that each main command needs, calculated without a GPU.

    python benchmarks/memory.py

The scripts' own code runs on fake CUDA tensors, which have a shape but no values, and the bytes
that are alive are added up. Autograd cannot run backward without a driver, so a step's peak is
what its forward pass keeps, and the gradients. cuDNN's workspaces and CUDA's context are left out.
"""

import contextlib
import sys
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import backends
import genotypes
import train_final
import train_search
from runtime import datasets, evaluation
from runtime.batches import InputSpec
from runtime.training import Batch
from train_imagenet import ImageNetFlags
from train_search import SearchFlags

GPU = torch.device("cuda", 0)
CIFAR = 60_000 * 3 * 32 * 32  # bytes, which stay on the device
COMMANDS = ["train_search.py", "train_search.py --space nb201", "train_final.py"]
COMMANDS += ["train_imagenet.py"]
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Trace(TorchDispatchMode):
    """Counts the bytes in use, and the operations that a CUDA graph could not record."""

    def __init__(self):
        super().__init__()
        self.alive, self.now, self.peak, self.faults = {}, 0, 0, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        without_a_fake = "_fused_sgd" in str(op) or "_amp_" in str(op)  # these work in place
        result = None if without_a_fake else op(*args, **kwargs or {})
        given, made = ([*filter(torch.is_tensor, tree_leaves(x))] for x in ((args, kwargs), result))
        if op.namespace == "aten" and (_WAITS & {*op.tags} or any(x.is_cpu for x in given + made)):
            self.faults[str(op)] += 1
        known = {id(x.untyped_storage()) for x in given} if op.namespace == "aten" else None
        for storage in (x.untyped_storage() for x in made if known is not None):
            if (key := id(storage)) not in known and key not in self.alive:
                self.alive[key] = weakref.finalize(storage, self._free, key, storage.nbytes())
                self.now += storage.nbytes()
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key, size):
        del self.alive[key]
        self.now -= size


class NoKernels:
    """Stands in for the Triton kernels, which allocate no memory of their own."""

    def __getitem__(self, grid):
        return lambda *arguments, **options: None

    halves = node = node_201 = property(lambda self: self)


def _to(net, device, memory_format=torch.channels_last):
    """Replace a network's tensors with fake ones on `device`, which Module.to cannot do."""
    for tensors in (x for module in net.modules() for x in (module._parameters, module._buffers)):
        for name, x in tensors.items():
            if x is not None:
                layout = memory_format if x.dim() == 4 else None
                fake = torch.empty(x.shape, dtype=x.dtype, device=device, memory_format=layout)
                tensors[name] = fake.requires_grad_(x.requires_grad)
    return net


class Noise:
    """Stands in for a split of any length, and takes no memory between its batches."""

    def __init__(self, count, spec):
        self.count, self.spec, self.device = count, spec, GPU

    def __len__(self):
        return self.count

    def batches(self, indices, augmentation=None):
        for n in map(len, indices):
            x = torch.empty(n, *self.spec.shape, device=GPU, memory_format=torch.channels_last)
            yield x, torch.empty(n, dtype=torch.long, device=GPU)


def trace(command, precision="bfloat16", capability=(8, 6)):
    """Return a command's GPU memory in GB, and the operations that a CUDA graph cannot record.

    Each CUDA graph keeps its own memory, so their peaks are added up.
    """
    traces, fake = [], FakeTensorMode(allow_non_fake_inputs=True)

    def traced(function):
        def call(*inputs):
            with Trace() as one:
                traces.append(one)
                return function(*inputs)

        return call

    def choose(net, options):
        stack.enter_context(fake)  # from here on: the network itself is built much faster without
        return backends.Cuda(net, options)

    def backward(loss):
        for p in run.net.parameters():
            p.grad = torch.empty_like(p)

    def steps(count, epoch=0):
        with unset_fake_temporarily():
            return [torch.arange(flags.batch_size)]

    def one_batch(learner, images, *_):
        learner.net.train()
        yield Batch(learner.backend.scalar(1), [next(images.batches([range(flags.batch_size)]))])

    stand_ins = {
        "backends.choose": choose,
        "backends.edit_detection.is_known": lambda thing: True,  # in spite of these stand-ins
        "backends.Cuda.replayed": lambda self, function: traced(function),
        "backends.Cuda.step_of": lambda self, learner, memory_probe: traced(learner.step),
        "backends.Cuda._addresses": lambda self: [],  # fake tensors have none
        "backends.fused.fused_kernels": NoKernels(),
        "runtime.training.Learner.steps": staticmethod(steps),
        "runtime.training.Learner.batches": one_batch,
        "runtime.training.Learner.finite": lambda learner, loss: loss,
        "torch.Tensor.backward": backward,
        "torch.nn.Module.to": _to,
        "torch.cuda.get_device_capability": lambda device: capability,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
    }
    imagenet = "imagenet" in command
    classes, side = (1000, 224) if imagenet else (10, 32)
    spec = InputSpec([*map(str, range(classes))], (3, side, side), [0] * 3, [1] * 3)
    splits = dict.fromkeys(("train", "val", "test"), Noise(10_000, spec))
    data = datasets.Data(spec, splits, datasets.Catalog([], {}), "", spec.shape)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(None))  # an epoch here has one batch
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        if "search" in command:
            flags = SearchFlags.resolve(SearchFlags.parse(None, command.split()[1:]))
            flags.precision = precision
            run = train_search.Supernet(flags, data, GPU)
            run.train(np.zeros((1, *run.space.gene_shape)), 0)
            with torch.no_grad(), run.backend.options.autocast():
                alpha = torch.empty(run.space.gene_shape, device=GPU)
                # Calibration takes its images 16 at a time, so more of them need no more memory.
                scorer = run.backend.scorer(alpha, run.calibration[:16])
                images, _ = next(data.splits["val"].batches([range(run.eval_batch_size)]))
                (traced(scorer) if run.backend.fuses else scorer)(images)
        else:
            kind = ImageNetFlags if imagenet else train_final.TrainFlags
            flags = kind.resolve({"arch": str(genotypes.EvNAS_A), "precision": precision})
            run = train_final.Trainer(flags, data, GPU)
            run.train_epoch(1)
            traced(evaluation.try_one_batch)(run.backend, data, None)
    held = 2 * sum(p.numel() * 4 for p in run.net.parameters()) + CIFAR * (not imagenet)
    total = held + sum(one.peak for one in traces)
    return total / 1e9, sum((one.faults for one in traces), Counter())


if __name__ == "__main__":
    for command in COMMANDS:
        recent, old = trace(command)[0], trace(command, "float16", (7, 5))[0]
        print(f"{command}: {recent:.1f} GB; in float16 and without Triton, {old:.1f} GB")
