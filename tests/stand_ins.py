"""The CUDA back end without a GPU: a stand-in for CUDA's recorder, and Triton's interpreter."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import backends

aten = torch.ops.aten


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it holds operations and their memory, and no Python value can change.

    Recording leaves no trace on tensors that existed before, and allows no transfer to or from
    the host. A replay writes into the very tensors that the recording made.
    """

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (aten._local_scalar_dense.default, aten.lift_fresh.default, aten.equal.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        for x in tensors((args, kwargs)):
            memory = x.untyped_storage()
            if memory.data_ptr() not in self.made and memory.data_ptr() not in self.before:
                self.before[memory.data_ptr()] = memory, memory.clone()
        frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        if not (op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"):
            self.calls.append((op, *frozen, [x.detach() for x in tensors(result)]))
            self.made |= {x.untyped_storage().data_ptr() for x in tensors(result)}
        return result

    def pool(self):
        return self.memory

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, outputs in self.calls:
                for kept, new in zip(outputs, tensors(op(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


@contextlib.contextmanager
def recording(graph, stream, pool=None):
    graph.memory = pool or object()
    try:
        with torch.random.fork_rng(devices=[]), graph:
            yield
    finally:
        for memory, content in graph.before.values():
            memory.copy_(content)


class Stream:
    def wait_stream(self, other):
        pass


def pretend_cuda(patch, capability=(9, 0)):
    """From now on the CUDA back end is chosen, and runs on the CPU."""
    patch.setattr(backends, "fastest", lambda device: backends.Cuda)
    patch.setattr(backends.kernels, "_library", lambda *_: None)
    patch.setattr(Graph, "replays", 0)
    for name, stand_in in {
        "CUDAGraph": Graph,
        "graph": recording,
        "Stream": Stream,
        "synchronize": lambda: None,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "get_device_capability": lambda device: capability,
    }.items():
        patch.setattr(torch.cuda, name, stand_in)


class Dispatched(TorchDispatchMode):
    """Collects each operation with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


class Arithmetic(TorchDispatchMode):
    """A GPU's products and convolutions: half precision summed in float32, and TF32 if allowed."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        products = aten.mm.default, aten.addmm.default
        if op not in (*products, aten.convolution.default, aten.convolution_backward.default):
            return op(*args, **kwargs or {})
        dtype, matmul = args[0].dtype, torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None) or matmul.allow_tf32
        if op in products and precision in ("tf32", True):
            args = tree_map_only(torch.Tensor, to_ten_bits, args)
        result = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype), result)


def to_ten_bits(x):
    return ((x.float().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
