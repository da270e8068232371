"""A second device, "gpu", that computes on the CPU but follows CUDA's rules.

An operation may not mix its tensors with the CPU's, and a function that would be recorded as a
CUDA graph may not wait for it. `install` changes torch for good, so it needs a process of its own.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import backends
from runtime import devices
from search_extras import pool

_setup_privateuseone_for_python_backend("gpu")
GPU, CPU = torch.device("gpu", 0), torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}
_graphs = []  # an entry for each recorded function that is running now


class BrokenRule(RuntimeError):
    """On CUDA this would fail."""


class OnDevice(torch.Tensor):
    """A tensor on the device. Its values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=GPU)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def tolist(self):
        return self.host.tolist()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnDevice({self.host})"


class Mode(TorchDispatchMode):
    """Also catches the operations that create a tensor on the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return value


def _run(op, args, kwargs):
    """Run an operation on the tensors' host values, and put its results where they belong."""
    given = {}  # each tensor, by the identity of its values

    def unwrapped(tensor):
        values = tensor.host if isinstance(tensor, OnDevice) else tensor
        given[id(values)] = tensor
        return values

    host_args = _mapped(unwrapped, tuple(args))
    host_kwargs = {name: _mapped(unwrapped, value) for name, value in kwargs.items()}
    from_cpu = [tensor for tensor in given.values() if not isinstance(tensor, OnDevice)]
    from_device, target = len(from_cpu) < len(given), kwargs.get("device")
    to_device = from_device if target is None else target.type == "gpu"
    if not (from_device or to_device):
        return op(*args, **kwargs)
    name = op.overloadpacket.__name__
    if from_device and from_cpu and not _may_mix(name, args, from_cpu):
        raise BrokenRule(f"{op} mixes the device's tensors with the CPU's")
    copies_in = from_cpu and name in (*_INDEXING, "copy_", "_to_copy")
    if _graphs and (name in _READING or copies_in or not to_device):
        raise BrokenRule(f"{op} waits for the device inside a CUDA graph")
    if name == "_fused_sgd_":
        _check_strides(*host_args[:3])
    if to_device and target is not None:
        host_kwargs["device"] = CPU

    def wrapped(values):
        if op._schema.is_mutable and id(values) in given:
            return given[id(values)]
        return OnDevice(values) if to_device else values

    return _mapped(wrapped, op(*host_args, **host_kwargs))


def _may_mix(name, args, from_cpu):
    """CUDA allows copies, indices from the CPU, and a CPU's single number as an input."""
    writes_on_cpu = name.endswith("_") and torch.is_tensor(args[0]) and args[0].is_cpu
    if name == "copy_" or writes_on_cpu:
        return name == "copy_"
    if name in _INDEXING and isinstance(args[0], OnDevice):
        return name == "index" or isinstance(args[2], OnDevice) or args[2].dim() == 0
    return all(tensor.dim() == 0 for tensor in from_cpu)


def _check_strides(parameters, gradients, momenta):
    for tensors in zip(parameters, gradients, momenta, strict=True):
        for size, *strides in zip(tensors[0].shape, *(x.stride() for x in tensors), strict=True):
            if size > 1 and len(set(strides)) > 1:
                raise BrokenRule("fused SGD needs one layout for weight, gradient and momentum")


def _moved(net, device, memory_format=None):
    """Module.to, which cannot turn a parameter into a subclass's tensor in place."""
    for module in net.modules():
        for tensors in module._parameters, module._buffers:
            for name, old in ((name, x) for name, x in tensors.items() if x is not None):
                layout = (
                    {"memory_format": memory_format} if memory_format and old.dim() == 4 else {}
                )
                with torch.no_grad():
                    new = old.to(device, **layout)
                if new is old:
                    continue
                if getattr(old, "has_optimizer", False):
                    raise BrokenRule("a parameter was moved after its optimiser was made")
                is_parameter = tensors is module._parameters
                tensors[name] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
    return net


def as_graph(function):
    """Call a function under the rules of a CUDA graph, without recording it."""

    def call(*inputs):
        if not all(isinstance(x, OnDevice) for x in inputs):
            raise BrokenRule("an input of a CUDA graph is not a tensor on the device")
        _graphs.append(function)
        try:
            return function(*inputs)
        finally:
            _graphs.pop()

    return call


class Unrecorded:
    """Takes the place of backends.replay.Replayed."""

    def __init__(self, function, failed):
        self.call = as_graph(function)

    def __call__(self, *inputs):
        return self.call(*inputs)

    def forget(self):
        pass


@contextlib.contextmanager
def install():
    """Within this, every run takes the CUDA back end on this device."""

    def module_to(net, *args, original=torch.nn.Module.to, **kwargs):
        return (_moved if args[:1] == (GPU,) else original)(net, *args, **kwargs)

    def tensor(*args, device=None, original=torch.tensor, **kwargs):
        return original(*args, **kwargs).to(device) if device else original(*args, **kwargs)

    def step_of(backend, learner, memory_probe, original=backends.Cuda.step_of):
        learner.optimizer.param_groups[0]["fused"] = True  # as on CUDA
        learner.optimizer._need_device_dtype_check_for_fused = False
        for parameter in learner.parameters:
            parameter.has_optimizer = True
        return original(backend, learner, memory_probe)

    torch.autograd.set_multithreading_enabled(False)
    torch.nn.Module.to, torch.tensor = module_to, tensor
    torch.cuda.get_device_capability = lambda device: (7, 5)  # too old for Triton
    devices.choose_device, pool.can_fork = lambda *_: GPU, lambda: False
    backends.fastest = lambda device: backends.Cuda
    backends.Cuda.step_of, backends.Cuda.calls_to_replay = step_of, 1
    backends.replay.Replayed = Unrecorded
    with Mode():
        yield
