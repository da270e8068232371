"""Compile, for one kind of GPU, each kernel as scoring launches it. No GPU is needed.

python tests/compile_kernels.py 90 16 8 32 32     the architecture, the width, layers and sides
"""

import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import model_search
from backends import fused, fused_kernels, plan

TYPES = {torch.float16: "*fp16", torch.float32: "*fp32", int: "i32", float: "fp32"}


class Launches:
    def __init__(self, kernel, seen):
        self.kernel, self.seen = kernel, seen

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **options):
        signature, constants, aligned = {}, {}, {}
        for n, (p, x) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            signature[p.name] = TYPES[getattr(x, "dtype", type(x))]
            if p.is_constexpr:
                signature[p.name], constants[p.name] = "constexpr", x
            elif torch.is_tensor(x) or p.name == "pixels":
                aligned[n,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, aligned)
        self.seen[self.kernel.__name__, *constants.items()] = source, options


def launches(width, layers, height, breadth):
    """Every distinct launch of both supernets, by the kernel's name and constants."""
    seen = {}
    for name in "halves", "node", "node_201":
        setattr(fused_kernels, name, Launches(getattr(fused_kernels, name), seen))
    nets = model_search.Network(width, 10, layers), model_search.Network201(width, 10, 1)
    for net, shape in zip(nets, [(2, 14, 8), (6, 5)], strict=True):
        weights = fused.fold(net.eval(), plan.plans(net), torch.zeros(shape))
        fused.score(net, weights, torch.zeros(1, 3, height, breadth))
    return seen


if __name__ == "__main__":
    architecture, *size = map(int, sys.argv[1:])
    for (name, *constants), (source, options) in launches(*size).items():
        built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert "mma" in built.asm["ptx"], "no tensor cores"
        assert built.metadata.shared <= 99 * 1024, "more shared memory than sm_86 has"
        print(name, *(f"{key}={x}" for key, x in constants), built.metadata.shared, flush=True)
